"""What a prefix must contain, as the options of InfiniOps' own build spell it."""

import re
from collections.abc import Iterable

from graphkiln import _core
from graphkiln._engine.compiler import Compiler
from graphkiln.devices.plugin import ONNX_TYPES
from graphkiln.devices.trials import all_trials

# These need no generated ATen wrapper.
_WRITTEN_BY_HAND = {
    "add", "cast", "convolution", "copy", "gemm", "rms_norm", "rotary_embedding",
    "scaled_dot_product_attention", "silu_and_mul",
}  # fmt: skip
# This wrapper comes from the in-place operator alone, and the others crash without it.
_ONLY_IN_PLACE = {"mul"}
_ALSO_IN_PLACE = {
    "bitwise_and", "bitwise_or", "bitwise_xor", "div", "eq", "fmod", "le", "lt", "pow",
    "remainder", "sub",
}  # fmt: skip


def build_options(operators: Iterable[str]) -> dict[str, list[str]]:
    """The values of InfiniOps' two allowlists that build these operators."""
    names = {re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower() for name in operators}
    wrappers = {name.removeprefix("internal") for name in names - _WRITTEN_BY_HAND - _ONLY_IN_PLACE}
    wrappers |= {f"{name}_" for name in names & (_ONLY_IN_PLACE | _ALSO_IN_PLACE)}
    return {"INFINI_OPS_OPS": sorted(names), "INFINI_OPS_TORCH_OPS": sorted(wrappers)}


def operators_for(compiler: Compiler) -> list[str]:
    """Those that a model may call on a device that has them all."""
    findings = [(t.name, ONNX_TYPES[t.operand], ONNX_TYPES[t.result], 0, "") for t in all_trials()]
    options = compiler.options
    return _core.device_operators(
        compiler.for_devices(), findings, options.optimize, options.disabled
    )
