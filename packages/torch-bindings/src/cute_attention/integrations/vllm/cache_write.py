"""Writes a step's keys and values into a GQA layer's cache.

Unlike vLLM's kernel, this one is a programmatic dependent launch, and lets the attention kernel
start early too. That matters in a decode step, where each launch costs more than the copy.
"""

import triton
import triton.language as tl
from torch import Tensor

_MOST_HEADS = 8  # of a program: at dim 128, 16 bytes for each thread
#: Or Triton would compile the kernel again for a value or an alignment that the warm-up lacked.
_ANY_VALUE = "slots", "k_scale", "v_scale", "k_scale_stride", "v_scale_stride", "page_size", "heads"


@triton.jit(do_not_specialize=_ANY_VALUE)
def _write(  # type: ignore[no-untyped-def]
    key, value, cache, slots, k_scale, v_scale,
    key_token_stride, key_head_stride, value_token_stride, value_head_stride,
    page_stride, head_stride, row_stride, k_scale_stride, v_scale_stride, page_size, heads,
    key_dim: tl.constexpr, key_width: tl.constexpr,
    value_dim: tl.constexpr, value_width: tl.constexpr, tile_heads: tl.constexpr,
):  # fmt: skip
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    slot = tl.load(slots + token)
    of_key, of_value = tl.arange(0, key_width)[None, :], tl.arange(0, value_width)[None, :]
    key += token * key_token_stride + head * key_head_stride
    value += token * value_token_stride + head * value_head_stride
    k = tl.load(key + of_key, (head < heads) & (of_key < key_dim))
    v = tl.load(value + of_value, (head < heads) & (of_value < value_dim))
    if cache.dtype.element_ty.primitive_bitwidth == 8:  # the stores then saturate
        k_descale = tl.load(k_scale + head * k_scale_stride, head < heads)
        v_descale = tl.load(v_scale + head * v_scale_stride, head < heads)
        k = tl.div_rn(k.to(tl.float32), k_descale)
        v = tl.div_rn(v.to(tl.float32), v_descale)
    row = cache + slot // page_size * page_stride + slot % page_size * row_stride
    row += head.to(tl.int64) * head_stride
    used = tl.where(head < heads, slot, -1) >= 0
    tl.store(row + of_key, k, used & (of_key < key_dim))
    tl.store(row + key_dim + of_value, v, used & (of_value < value_dim))


def write(
    key: Tensor, value: Tensor, cache: Tensor, slots: Tensor, k_scale: Tensor, v_scale: Tensor
) -> None:
    """`cache` is `(pages, KV heads, page size, key then value)`, and a slot of -1 is padding.

    `key` and `value` may have more tokens than `slots`. For an FP8 cache they are divided by their
    scales: one, or one for each head.
    """
    _, heads, key_dim = key.shape
    value_dim = value.shape[2]
    tile_heads = min(_power_of_two(heads), _MOST_HEADS)
    _write[slots.shape[0], -(-heads // tile_heads)](
        key, value, cache, slots, k_scale, v_scale,
        *key.stride()[:2], *value.stride()[:2], *cache.stride()[:3],
        int(k_scale.numel() > 1), int(v_scale.numel() > 1), cache.shape[2], heads,
        key_dim, _power_of_two(key_dim), value_dim, _power_of_two(value_dim), tile_heads,
        launch_pdl=True,
    )  # fmt: skip


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
