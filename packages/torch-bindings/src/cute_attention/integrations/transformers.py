"""`attn_implementation="cute"` for Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from cute_core import SoftCap, Variant
from cute_core.runtime.checks import expect

from .._ops.attention import attention
from ._bands import Band, make_mask
from ._tables import table_variant

__all__ = ["register"]

#: What some models pass that bears on the result, and we lack. The last is continuous batching's.
_REFUSED = frozenset(
    {"position_bias", "block_indices", "sinks", "output_attentions", "write_index"}
)


def register() -> None:
    """Offer `attn_implementation="cute"`. No model changes until it asks for that."""
    AttentionInterface.register("cute", _forward)
    AttentionMaskInterface.register("cute", make_mask)


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Band | Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Takes `(batch, heads, tokens, dim)`, and returns `(batch, tokens, heads, dim)`."""
    q, k, v, mask = (
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attention_mask,
    )
    q_offsets, k_offsets, table = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k"), None
    if mask is None:
        mask = _band_of(module, given)
    if not isinstance(mask, Band):
        table = table_variant(mask, q, k.shape[1], given.get("indices"))
        options: dict[str, Any] = {}
    else:
        options = mask.options
        if given.get("indices") is not None:
            raise NotImplementedError("indices need a 4-D attention_mask, or config.index_topk")
        if mask.keys is not None and mask.keys != k.shape[1]:
            raise ValueError(f"key must have its mask's {mask.keys} tokens, got {k.shape[1]}")
        if q_offsets is None:
            if mask.may_be_packed:
                mask.find_packing(given.get("position_ids"), len(q))
            q_offsets = k_offsets = mask.offsets
    if q_offsets is None:
        return _attend(module, q, k, v, options, table, given), None
    if not isinstance(mask, Band) or mask.is_padded:
        raise NotImplementedError("cu_seq_lens_q must come without padding or a static cache")
    k_offsets = q_offsets if k_offsets is None else k_offsets
    options = options | {"cu_seqlens_q": q_offsets.int(), "cu_seqlens_k": k_offsets.int()}
    out = _attend(module, q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options, None, given)
    return out.unflatten(0, q.shape[:2]), None


def _band_of(module: torch.nn.Module, given: dict[str, Any]) -> Band:
    """For a model that makes no mask."""
    causal, size = given.get("is_causal"), given.get("sliding_window")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    return Band({"causal": causal, "window": None if size is None else (size - 1, size - 1)})


def _attend(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    variant: Variant | list[Variant] | None,
    given: dict[str, Any],
) -> Tensor:
    if given.get("dropout") or not _REFUSED.isdisjoint(given):
        _refuse(given)
    if q.dtype is torch.float32 or k.dtype is torch.float32:
        q, k, v = _autocast(q, k, v)
    if cap := given.get("softcap"):
        variant = SoftCap(cap) if variant is None else [SoftCap(cap), variant]  # type: ignore
    options = {"scale": given.get("scaling"), "sink": given.get("s_aux"), **options}
    try:
        return attention(q, k, v, variant=variant, **options)
    except NotImplementedError as error:
        if module.training or not torch.is_grad_enabled():
            raise
        reason = str(error)
    # Inference that only lacks `no_grad`. If the reason was not the gradient, this raises again.
    with torch.no_grad():
        out = attention(q, k, v, variant=variant, **options)
    return _WithoutGradient.apply(reason, out, q, k, v, options["sink"])


def _refuse(given: dict[str, Any]) -> None:
    wanted = "be 0: use model.eval(), or set the model's attention dropout to 0"
    expect(not given.get("dropout"), "dropout", wanted, given.get("dropout"), NotImplementedError)
    for name in _REFUSED:
        if given.get(name) is not None and given[name] is not False:
            raise NotImplementedError(f'attn_implementation="cute" does not take {name}')


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As a matrix product would. Rotary embeddings leave queries and keys in float32."""
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return tensors
    return tuple(x.to(torch.get_autocast_dtype(kind)) for x in tensors)


class _WithoutGradient(torch.autograd.Function):
    """Puts an error off until a gradient is really asked for."""

    @staticmethod
    def forward(context: Any, reason: str, out: Tensor, *inputs: Tensor | None) -> Tensor:
        context.reason = reason
        return out.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(context.reason)
