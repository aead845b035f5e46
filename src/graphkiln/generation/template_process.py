"""The process that `template.render` starts. Its Jinja is the dialect that transformers offers."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

# What a template may use beyond a few copies of what it is given.
_SPARE_BYTES, _SPARE_CHARACTERS = 256 << 20, 1 << 18
_LONGEST_MESSAGE = 500


class Refusal(Exception):
    pass


class GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def raise_exception(message: object) -> NoReturn:
    raise Refusal(message)


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def render(template: str, variables: dict[str, Any]) -> str:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda format: time.strftime(format),
    }
    return environment.from_string(template).render(variables)


def lower_limit(kind: int, most: int) -> None:
    now, _ = resource.getrlimit(kind)
    most = most if now == resource.RLIM_INFINITY else min(most, now)
    resource.setrlimit(kind, (most, most))


def main() -> None:
    request = sys.stdin.read()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    lower_limit(resource.RLIMIT_AS, in_use + _SPARE_BYTES + 64 * len(request))
    lower_limit(resource.RLIMIT_CPU, int(sys.argv[1]))
    lower_limit(resource.RLIMIT_CORE, 0)
    try:
        text = render(**json.loads(request))
        is_sane = len(text) <= _SPARE_CHARACTERS + 8 * len(request)
        reply = ("done", text) if is_sane else ("failed", f"it writes {len(text):,} characters")
    except Refusal as error:
        reply = "refused", str(error)[:_LONGEST_MESSAGE]
    except MemoryError:
        reply = "failed", "it takes too much memory"
    except jinja2.TemplateSyntaxError as error:
        reply = "failed", f"line {error.lineno}: {error.message}"[:_LONGEST_MESSAGE]
    except Exception as error:
        reply = "failed", f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
