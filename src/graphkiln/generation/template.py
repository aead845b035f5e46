"""Renders a chat template, which is a program from an untrusted file.

Jinja's sandbox keeps it from Python's internals, but not from `'a' * 10**12` or endless loops. So
it runs in a process of its own, with limits on time and memory.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphkiln.errors import InputError, ModelError, ResourceError

MOST_SECONDS = 5
_SCRIPT = Path(__file__).with_name("template_process.py")


def render(template: str, messages: Sequence[Mapping[str, Any]], tokens: Mapping[str, str]) -> str:
    """The prompt for the assistant's next turn. `tokens` are the special ones, by their roles."""
    variables = {"messages": messages, "add_generation_prompt": True, **tokens}
    variables |= {"tools": None, "documents": None}
    try:
        request = json.dumps({"template": template, "variables": variables})
    except (TypeError, ValueError) as error:
        raise InputError(f"messages must be plain data: {error}") from None
    # By its path, so that it imports neither NumPy nor the extension.
    command = [sys.executable, "-P", str(_SCRIPT), str(MOST_SECONDS)]
    try:
        done = subprocess.run(command, input=request.encode(), capture_output=True)
    except OSError as error:
        raise ResourceError(f"cannot start Python for the chat template: {error}") from None
    if done.returncode < 0:
        raise ModelError(f"the chat template crashed, or ran for more than {MOST_SECONDS} seconds")
    if done.returncode > 0:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ResourceError(f"the process for the chat template failed: {cause}")
    outcome, text = json.loads(done.stdout)
    if outcome == "refused":
        raise InputError(f"the chat template refuses this conversation: {text}")
    if outcome == "failed":
        raise ModelError(f"the chat template fails: {text}")
    return str(text)
