"""What every generation and fork of FlashAttention shares."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.variants.binding import Bound
from cute_mla_decode.dense import WIDTHS

from .. import MISSING_INDEX, Alibi, SoftCap, Variant, attention, mla_decode, sparse_mla
from ._arguments import excludes, needs
from ._layout import aligned, contiguous
from ._no_backward import without_backward
from ._qv import by_kv_head
from ._tokens import arange, batch_of, filled, visible_keys

Window = Sequence[int | None] | Tensor
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]

_NO_DESCALES = None, None, None
_LENGTHS = "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "seqstart_k"


class Chunks(Variant):
    """A query sees only the keys of its own chunk, as in Llama 4."""

    def __init__(self, size: int) -> None:
        self.size = size

    def mask(self, at: Any) -> Any:
        first = at.query // self.size * self.size
        return (at.key >= first) & (at.key - first < self.size)


class Offsets(NamedTuple):
    """A window with a negative bound, so that it lies wholly on one side of its query."""

    left: int | None
    right: int | None


class Band(Variant):
    def __init__(self, window: Offsets) -> None:
        self.left, self.right = (
            UNBOUNDED if x is None else max(min(x, UNBOUNDED), -UNBOUNDED) for x in window
        )

    def mask(self, at: Any) -> Any:
        return (at.query - at.key <= self.left) & (at.key - at.query <= self.right)


class AlibiByRequest(Variant):
    def __init__(self, slopes: Tensor, batch: int) -> None:
        self.slopes, self.batch = slopes, batch

    def check(self, heads: int) -> None:
        if (shape := tuple(self.slopes.shape)) != (self.batch, heads):
            wanted = f"{(heads,)} or {(self.batch, heads)}"
            raise ValueError(f"alibi_slopes must have shape {wanted}, got {shape}")

    def score(self, score: Any, at: Any) -> Any:
        return score - self.slopes[at.request, at.head] * abs(at.query - at.key)


def bound(size: Any) -> int | None:
    """One side of a window. The peers take a tensor's entry too, and wait for it as this does."""
    if type(size) is not int and isinstance(size, Tensor):  # the first test is the quicker
        size = operator.index(size)
    return None if size is None or size < 0 else size


def bounds(window: Window | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if len(window) != 2:
        raise ValueError(f"window_size must be (left, right), got {len(window)} entries")
    return bound(window[0]), bound(window[1])


def with_offsets(window: Window, causal: bool, *, takes_minus_one: bool = False) -> Window:
    """FlashAttention-4's window, where a lone negative bound may be an offset.

    Some of its versions take it for no bound, but callers spell that -1 or None. So -1 is refused,
    unless it stands beside a number and `takes_minus_one`. Under a causal mask it is no bound.
    """
    if causal or window is None or len(window) != 2:
        return window
    left, right = (None if x is None else operator.index(x) for x in window)
    sides = [x for x in (left, right) if x is not None]
    negative = [x for x in sides if x < 0]
    if len(negative) != 1 or (takes_minus_one and len(sides) == 2 and negative == [-1]):
        return left, right
    if negative == [-1] or (len(sides) == 2 and sum(sides) < 0):
        raise NotImplementedError(
            f"window_size {left, right} means different things in FlashAttention-4's versions: "
            "give None for no bound"
        )
    return Offsets(left, right)


def unpacked(name: str, x: Tensor) -> tuple[Tensor, ...]:
    """Views of a packed `kv` or `qkv`, whose name says how many there are."""
    if x.dim() < 4 or x.shape[-3] != len(name):
        wanted = f"have shape (..., tokens, {len(name)}, heads, dim)"
        raise ValueError(f"{name} must {wanted}, got {tuple(x.shape)}")
    return x.unbind(-3)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    qv: Tensor | None,
    scale: float | None,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    return_lse: bool,
    chunk: int | None = None,
    slopes: Tensor | None = None,
    descales: Descales = _NO_DESCALES,
    indices: Tensor | None = None,
    deterministic: bool = False,
    heads_last: bool = False,
    is_cache: bool = False,
    mask: Variant | None = None,
    mods: Bound | None = None,
    **shared: Any,
) -> tuple[Tensor, Any]:
    """The output, and the LSE or None. `shared` are spelt as `attention` spells them.

    Traced `mods` are the whole variant, and do not go with `qv`.
    """
    left, right = bounds(window)
    q = aligned(q)
    may_copy = not is_cache and shared.get("page_table") is None
    if may_copy:
        k, v = aligned(k), aligned(v)
    for name in _LENGTHS:
        if (lengths := shared.get(name)) is not None:
            shared[name] = contiguous(lengths)
    variants: list[Variant] = [SoftCap(softcap)] if softcap and softcap > 0 else []
    if slopes is not None:
        batch = batch_of(q, shared.get("cu_seqlens_q"))
        variants.append(Alibi(slopes) if slopes.dim() == 1 else AlibiByRequest(slopes, batch))
    variants += [] if mask is None else [mask]
    if isinstance(window, Offsets):  # the nearest window skips work, and a mask does the rest
        excludes("with a negative bound in window_size", qv=qv, score_mod=mods)
        variants.append(Band(window))
        left, right = (None if x is None else max(x, 0) for x in window)
    chunk = chunk if chunk and chunk > 0 else 0
    if chunk and qv is None:  # a mask skips no work, but a window around the chunk does
        variants.append(Chunks(chunk))
        left, right = (chunk - 1 if b is None else min(b, chunk - 1) for b in (left, right))
    # Engines pass descales whatever the dtype, and FlashAttention applies only those of FP8.
    q_descale, k_descale, v_descale = descales if v.itemsize == 1 else _NO_DESCALES
    q_descale = q_descale if q.itemsize == 1 else None
    if indices is not None:
        needs("with gather_kv_indices", qv=qv)

    variant: Any = (variants or None) if mods is None else mods

    def call() -> Any:
        if qv is None:
            return attention(
                q, k, v, causal=causal, window=(left, right), scale=scale, variant=variant,
                q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
                deterministic=deterministic, return_lse=return_lse, **shared,
            )  # fmt: skip
        return _with_qv(
            q, aligned(qv), k, v, window=(left, right), causal=causal or right == 0, chunk=chunk,
            variants=variants, descales=(q_descale, k_descale, v_descale), indices=indices,
            may_copy=may_copy, scale=scale, return_lse=return_lse, **shared,
        )  # fmt: skip

    try:
        result = call()
    except NotImplementedError as refusal:
        if shared.get("out") is not None:  # autograd cannot follow a write to it
            raise
        inputs = q, k, v, qv, slopes, shared.get("sink"), *descales, *(mods.tensors if mods else ())
        result = without_backward(call, refusal, *inputs)
    if not return_lse:
        return result, None
    out, lse = result
    # A copy, not a view: the engines' merge kernels assume that it is contiguous.
    return out, lse if heads_last else lse.mT.contiguous()


def _with_qv(
    q: Tensor,
    qv: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: tuple[int | None, int | None],
    causal: bool,
    chunk: int,
    variants: list[Variant],
    descales: Descales,
    indices: Tensor | None,
    may_copy: bool,
    return_lse: bool,
    **shared: Any,
) -> Any:
    """One call of latent attention if that will do; else, outside a cache, several."""
    left, right = window
    window_size = left if causal or left is not None else right
    is_one_call = _is_latent(k, v) and window_size is None and shared.get("seqused_q") is None
    is_plain = v.itemsize > 1 and indices is None and shared.get("out") is None
    if may_copy and is_plain and not is_one_call:
        results = by_kv_head(
            q, qv, k, v, batch=batch_of(q, shared.get("cu_seqlens_q")), causal=causal,
            window=window, chunk=chunk, variants=variants,
            **{name: x for name, x in shared.items() if x is not None},
        )  # fmt: skip
        return results if return_lse else results[0]
    excludes("with qv", window_size=window_size)
    q_descale, k_descale, v_descale = descales
    if k_descale is not v_descale:
        raise NotImplementedError("with qv, the descales of k and v must be the same tensor")
    return _latent(
        (qv, q), (v, k), indices, [*variants, Chunks(chunk)] if chunk else variants, q_descale,
        k_descale, causal=causal, return_lse=return_lse, **shared,
    )  # fmt: skip


def _is_latent(k: Tensor, v: Tensor) -> bool:
    shapes = v.shape[-2:], k.shape[-2:]
    return any(shapes == ((1, latent), (1, rotary)) for latent, rotary in WIDTHS)


def _latent(
    q: tuple[Tensor, Tensor],
    kv: tuple[Tensor, Tensor],
    indices: Tensor | None,
    variants: list[Variant],
    q_descale: Tensor | None,
    kv_descale: Tensor | None,
    *,
    page_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    seqstart_k: Tensor | None = None,
    **shared: Any,
) -> Any:
    excludes("with qv", seqused_q=seqused_q, cache_leftpad=seqstart_k)
    if not _is_latent(k=kv[1], v=kv[0]):
        wanted = "one head, 64 and 512 wide, or 64 and 256"
        got = f"{kv[1].shape[-2:]}, {kv[0].shape[-2:]}"
        raise NotImplementedError(f"with qv, k and v must have {wanted}, got {got}")
    if indices is None:
        return mla_decode(
            q, kv, page_table, seqused_k, q_descale=q_descale, kv_descale=kv_descale,
            variant=variants or None, **shared,
        )  # fmt: skip
    excludes("with gather_kv_indices", softcap=variants or None)
    if kv[0].itemsize > 1:
        excludes("with gather_kv_indices", q_descale=q_descale, k_descale=kv_descale)
    shared |= {"q_descale": q_descale, "kv_descale": kv_descale}
    return _gathered(q, kv, indices, page_table, seqused_k, **shared)


def _gathered(
    q: tuple[Tensor, Tensor],
    kv: tuple[Tensor, Tensor],
    indices: Tensor,
    page_table: Tensor | None,
    lengths: Tensor | None,
    *,
    causal: bool,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    **shared: Any,
) -> Any:
    """`indices` are positions in the query's request."""
    if cu_seqlens_k is not None:  # no page table describes ragged keys, so find their slots
        excludes("with a page table", cu_seqlens_k=page_table)
        lengths = cu_seqlens_k.diff() if lengths is None else lengths
        request, count = visible_keys(q[0], cu_seqlens_q, lengths, causal)
        seen = (indices >= 0) & (indices < count[..., None])
        start = cu_seqlens_k[request][..., None]
        exists = (start >= 0) & (indices < len(kv[0]) - start)
        slots = torch.where(seen & exists, indices + start, -1)
        missing = (seen & ~exists) | (indices == MISSING_INDEX)
        return sparse_mla(q, kv, slots.masked_fill(missing, MISSING_INDEX), **shared)
    if page_table is None:  # each request is one page
        batch, tokens = kv[0].shape[:2]
        page_table = arange(batch, indices)[:, None]
        lengths = filled(batch, tokens, indices) if lengths is None else lengths
    return sparse_mla(
        q, kv, indices, page_table=page_table, seqlens=lengths, cu_seqlens_q=cu_seqlens_q,
        causal=causal, **shared,
    )  # fmt: skip


def unused_schedule(like: Tensor) -> Tensor:
    """Engines copy it into a buffer of their own, so it must be a tensor."""
    return filled(1, 0, like)
