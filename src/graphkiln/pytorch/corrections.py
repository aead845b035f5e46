"""Where the ONNX exporter's form of an operator fails, or gives another result than PyTorch."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _building

_aten = torch.ops.aten

# These take PyTorch's own decompositions.
DECOMPOSED = {
    _aten._native_batch_norm_legit_functional.default,  # It would ignore `training`.
    _aten._native_batch_norm_legit.no_stats,
    _aten.log_sigmoid.default,  # These would overflow on the way.
    _aten.logaddexp.default,
    _aten.logaddexp2.default,
}


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **more: Any,
) -> Any:
    """ONNX's Attention needs four axes, broadcasts less, and has no dropout."""
    grouped = more.get("enable_gqa", False)
    if (
        not dropout_p
        and query.ndim == key.ndim == value.ndim == 4
        and query.size(0) == key.size(0)
        and key.shape[:2] == value.shape[:2]
        and (query.size(1) > key.size(1) if grouped else query.size(1) == key.size(1))
        and (attn_mask is None or attn_mask.size(-1) == key.size(2))
    ):
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(query.dtype)
    plain = _aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, dropout_p, is_causal, **more)[0]


def _cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Any:
    """ONNX's has neither smoothing nor probabilities for targets."""
    if not label_smoothing and not target.is_floating_point():
        return NotImplemented
    return _aten.cross_entropy_loss.default._op_dk(
        torch._C.DispatchKey.CompositeImplicitAutograd,
        *(x, target, weight, reduction, ignore_index, label_smoothing),
    )


def _promoted(*operands: Any) -> list[Any]:
    dtype, device = torch.result_type(*operands), next(filter(torch.is_tensor, operands)).device
    return [
        x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype, device=device)
        for x in operands
    ]


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """From the exact remainder: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    a, b = _promoted(a, b)
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round()
    is_beyond = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = torch.where(b == 0, a / b, torch.where(is_beyond, quotient - 1, quotient))
    return quotient, torch.where(is_beyond, rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Any:
    if torch.result_type(a, b).is_floating_point:
        return _divmod(a, b)[0]
    return NotImplemented if torch.is_tensor(a) else torch.floor_divide(*_promoted(a, b))


def _remainder(a: Any, b: Any) -> Any:
    return _divmod(a, b)[1] if torch.result_type(a, b).is_floating_point else NotImplemented


def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """The exporter divides integers in float32."""
    if rounding_mode == "floor":
        return a // b
    if rounding_mode == "trunc" and not torch.result_type(a, b).is_floating_point:
        return (a - torch.fmod(a, b)) // b
    return NotImplemented


def _real(x: Any) -> Any:
    return x.to(torch.result_type(x, 1.0))


def _newer(name: str, x: Any, *more: Any, **attributes: int) -> Any:
    """A real function that ONNX gained after the exporter's opset. Its stand-ins lose digits."""
    if x.is_complex():
        return NotImplemented
    return torch.onnx.ops.symbolic(name, [x, *more], attributes, dtype=x.dtype, shape=x.shape)


def _logcumsumexp(x: Any, dim: int) -> Any:
    return _newer("LogCumSumExp", x, axis=dim) if x.ndim else x.clone()


def _cumprod(x: Any, dim: int, *, dtype: Any = None) -> Any:
    x = x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    axis = torch.scalar_tensor(dim, dtype=torch.int64, device=x.device)
    return _newer("CumProd", x, axis) if x.ndim else x.clone()


def _sign(x: Any) -> Any:
    """That of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


def _signbit(x: Any) -> Any:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else NotImplemented


def _atan2(y: Any, x: Any) -> Any:
    """The exporter's hides NaN, and takes -0 for either sign."""
    y, x = map(_real, _promoted(y, x))
    rise, run = y.abs(), x.abs()
    angle = torch.where(rise == run, (rise > 0).to(y.dtype), rise / run).atan()
    angle = torch.where(x.signbit(), math.pi - angle, angle)
    return torch.where(y.signbit(), -angle, angle)


def _add(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    is_logical = torch.result_type(a, b) == torch.bool and alpha
    return torch.logical_or(*_promoted(a, b)) if is_logical else NotImplemented


def _mean(x: Any, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The exporter's converts afterwards, and needs axes."""
    if dtype is None and (dim or not x.ndim):
        return NotImplemented
    return x.to(dtype or x.dtype).mean(dim or [*range(x.ndim)], keepdim)


def _hamming(
    length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **kind: Any
) -> Any:
    """ONNX's has other coefficients."""
    dtype = kind.get("dtype") or torch.get_default_dtype()
    steps = torch.arange(length, dtype=dtype, device=kind.get("device"))
    if length <= 1:
        return steps + 1
    return alpha - beta * torch.cos(steps * (2 * math.pi / (length if periodic else length - 1)))


def _hann(length: Any, periodic: bool, **kind: Any) -> Any:
    return _hamming(length, periodic, 0.5, 0.5, **kind)


def _round(x: Any) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


def _position(op: Any) -> Any:
    """The exporter's keeps just one axis of a whole tensor."""

    def find(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        return op(x).reshape([1] * x.ndim) if dim is None and keepdim else NotImplemented

    return find


def _along_all_axes(op: Any) -> Any:
    def reduce(x: Any, dim: Any = (), keepdim: bool = False) -> Any:
        return NotImplemented if dim else op(x, [*range(x.ndim)], keepdim) if x.ndim else x.clone()

    return reduce


def _sort(x: Any, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return _aten.sort.default(x, dim, descending)  # ONNX's TopK is always stable.


# One that returns NotImplemented leaves the call to the exporter.
TABLE = {
    _aten.add.Tensor: _add,
    _aten.amax.default: _along_all_axes(_aten.amax.default),
    _aten.amin.default: _along_all_axes(_aten.amin.default),
    _aten.argmax.default: _position(_aten.argmax.default),
    _aten.argmin.default: _position(_aten.argmin.default),
    _aten.atan2.default: _atan2,
    _aten.cross_entropy_loss.default: _cross_entropy,
    _aten.cumprod.default: _cumprod,
    _aten.div.Scalar_mode: _divide,
    _aten.div.Tensor_mode: _divide,
    _aten.expm1.default: lambda x: _newer("Expm1", _real(x)),
    _aten.floor_divide.default: _floor_divide,
    _aten.hamming_window.default: _hamming,
    _aten.hamming_window.periodic: _hamming,
    _aten.hamming_window.periodic_alpha: _hamming,
    _aten.hamming_window.periodic_alpha_beta: _hamming,
    _aten.hann_window.periodic: _hann,
    _aten.log1p.default: lambda x: _newer("Log1p", _real(x)),
    _aten.logcumsumexp.default: _logcumsumexp,
    _aten.mean.dim: _mean,
    _aten.remainder.Scalar: _remainder,
    _aten.remainder.Scalar_Tensor: _remainder,
    _aten.remainder.Tensor: _remainder,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.sign.default: _sign,
    _aten.signbit.default: _signbit,
    _aten.sort.stable: _sort,
    torch.ops.prims.signbit.default: _signbit,
    **{op.default: _round for op in (_aten.ceil, _aten.floor, _aten.round, _aten.trunc)},
}


@contextlib.contextmanager
def unrounded_numbers() -> Iterator[None]:
    """The exporter would round a number to float32 before it casts it to float64."""
    usual = _building._process_python_constants

    def processed(signature: Any, inputs: Any, types: Any, constants: Any, opset: Any) -> Any:
        if signature.name in ("Cast", "CastLike") and isinstance(inputs["input"], float):
            inputs["input"] = opset.Constant(value=ir.tensor(inputs["input"], ir.DataType.DOUBLE))
        return usual(signature, inputs, types, constants, opset)

    _building._process_python_constants = processed
    try:
        yield
    finally:
        _building._process_python_constants = usual


def problem(node: torch.fx.Node) -> str | None:
    """Why the exporter's form of this call would be wrong, if it would."""
    kind = getattr(node.target, "overloadpacket", None)
    if kind is None:
        return None
    names = (argument.name for argument in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if given.get("divisor_override") is not None:
        return "has no form in ONNX with divisor_override"
    if given.get("reduce") == "mean":
        return 'has no form in ONNX with reduce="mean"'
    if given.get("use_input_stats") and given["running_mean"] is not None:
        return "cannot update its running statistics"
    if kind is _aten.multinomial and given["num_samples"] != 1 and not given.get("replacement"):
        return "has no form in ONNX without replacement"
    if "upsample_" in kind.__name__:
        return _resizing_problem(node, given, kind.__name__.endswith("_aa"))
    if kind is _aten.special_erfcx:
        return "has no accurate form in ONNX"
    if kind is _aten.as_strided:
        value = given["self"].meta["val"]
        if not value.is_contiguous() or value.storage_offset() != 0:
            return "depends on how its operand lies in memory"
    return None


def _resizing_problem(node: torch.fx.Node, given: dict[str, Any], antialias: bool) -> str | None:
    if antialias and given["align_corners"]:
        return "has no form in ONNX with both antialias and align_corners"
    scales = given.get("scale_factors") or [given.get("scales_h"), given.get("scales_w")]
    shapes = (value.meta["val"].shape[::-1] for value in (node.args[0], node))
    for scale, before, after in zip(scales[::-1], *shapes, strict=False):
        if scale is None or scale % 1 == 0:
            continue
        # PyTorch copies an axis that keeps its size, and the exporter's antialias ignores scales.
        if after != before * scale if antialias else 1 < scale < 2 and after == before:
            return "has no form in ONNX with this scale_factor, unless recompute_scale_factor=True"
    return None
