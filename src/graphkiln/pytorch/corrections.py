"""Where the ONNX exporter's form of an operator fails, or gives another result than PyTorch."""

from typing import Any

import torch

_aten = torch.ops.aten

# These take PyTorch's own decompositions.
DECOMPOSED = {
    _aten._native_batch_norm_legit_functional.default,  # It would ignore `training`.
    _aten._native_batch_norm_legit.no_stats,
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


# One that returns NotImplemented leaves the call to the exporter.
TABLE = {_aten.scaled_dot_product_attention.default: _attention}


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
    if kind is _aten.as_strided:
        value = given["self"].meta["val"]
        if not value.is_contiguous() or value.storage_offset() != 0:
            return "depends on how its operand lies in memory"
    return None
