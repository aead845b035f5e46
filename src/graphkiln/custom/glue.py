"""Generates the typed C++ view of each schema in a file."""

import re
from collections.abc import Callable, Iterable

from graphkiln.custom.schema import Parameter, Schema, SchemaError, parse

_TYPES = {"int": "int64_t", "float": "double", "bool": "bool", "str": "std::string_view"}
# The words of C++ that are likely as names.
_KEYWORDS = re.compile(
    "and|auto|bool|break|case|char|class|const|default|delete|do|double|else|enum|export|false|"
    "float|for|if|inline|int|long|namespace|new|not|operator|or|private|public|register|return|"
    "short|signed|static|struct|switch|template|this|true|union|unsigned|using|void|while|xor"
)


def _identifier(name: str) -> str:
    return f"{name}_" if _KEYWORDS.fullmatch(name) else name


def _typed(parameter: Parameter, tensor: str) -> str:
    kind = f"graphkiln::{tensor}" if parameter.is_tensor else _TYPES[parameter.kind]
    kind = f"std::span<const {kind}>" if parameter.is_list else kind
    return f"std::optional<{kind}>" if parameter.optional else kind


def _structure(
    name: str, schema: Schema, type_of: Callable[[Parameter], str | None], extra: str = ""
) -> Iterable[str]:
    fields = [
        (index, _identifier(parameter.name), kind)
        for index, parameter in enumerate((*schema.arguments, *schema.fresh))
        if (kind := type_of(parameter))
    ]
    yield f"  struct {name} {{"
    yield from (f"    {kind} {field}{{}};" for _, field, kind in fields)
    if extra:
        yield f"    {extra} workspace{{}};"
    yield f"    friend void for_each_field({name}& self, auto&& visit) {{"
    yield from (f"      visit({index}, self.{field});" for index, field, _ in fields)
    yield "    }"
    yield "  };"


def _definition(schema: Schema) -> Iterable[str]:
    written = {output.name for output in schema.outputs}
    yield f"namespace {'::'.join(map(_identifier, schema.domain.split('.')))} {{"
    yield f"struct {_identifier(schema.name)} {{"
    yield f'  static constexpr const char* kSchema = R"schema({schema.text})schema";'
    yield f"  static constexpr int kFields = {len(schema.arguments) + len(schema.fresh)};"
    yield from _structure("Specs", schema, lambda x: _typed(x, "Spec"))
    yield from _structure(
        "Memory", schema, lambda x: "graphkiln::Layout" if x.is_tensor else None, "int64_t"
    )
    yield from _structure(
        "Call",
        schema,
        lambda x: _typed(x, "Output" if x.name in written else "Input"),
        "std::span<std::byte>",
    )
    yield "};"
    yield "}\n"


def generate(schemas: str, name: str) -> str:
    """A header for the text of the file `name`: one schema a line, and comments after #."""
    lines = ["// Generated from schemas. Do not edit.", "#pragma once\n"]
    lines.append("#include <graphkiln/operator.h>\n")
    for number, line in enumerate(map(str.strip, schemas.splitlines()), 1):
        try:
            lines += _definition(parse(line)) if line and not line.startswith("#") else ()
        except SchemaError as error:
            raise SchemaError(f"{name}:{number}: {error}") from None
    return "\n".join(lines)
