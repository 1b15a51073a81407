"""A sparse layer's queries: rotates the attention's, and rotates and rounds the indexer's.

vLLM's Triton kernel for this starts three programs for each token and head, and in a prefill on
Hopper takes longer than the attention does. This one has a program for 16 heads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.models.deepseek_v32.common import kernels as stock

from .._warm_up import FP8

_HEADS = tl.constexpr(16)
_ROTARY = tl.constexpr(64)  # channels; an indexer's head has as many again that are not rotated
_LARGEST_FP8 = tl.constexpr(448.0)
_LEAST_AMAX = tl.constexpr(1e-4)  # the model's


@triton.jit
def _rotated(x, angles, interleaved: tl.constexpr):  # type: ignore[no-untyped-def]
    """`angles` points at a position's cosines, then its sines."""
    pair = tl.arange(0, _ROTARY // 2)[None, :]
    cos = tl.load(angles + pair).to(tl.float32)
    sin = tl.load(angles + _ROTARY // 2 + pair).to(tl.float32)
    if interleaved:
        pairs = x.reshape(_HEADS, _ROTARY // 2, 2)
    else:
        pairs = x.reshape(_HEADS, 2, _ROTARY // 2).permute(0, 2, 1)
    real, imaginary = pairs.to(tl.float32).split()
    pairs = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    if not interleaved:
        pairs = pairs.permute(0, 2, 1)
    return pairs.reshape(_HEADS, _ROTARY)


@triton.jit
def _power_of_two_above(x):  # type: ignore[no-untyped-def]
    """Or equal: any bit of the mantissa carries into the exponent."""
    return ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["positions", "weights", "weights_stride"])
def _prepare(  # type: ignore[no-untyped-def]
    positions, rotary, angles, rotary_out, q, q_angles, q_out, weights, weights_out, weight_scale,
    rotary_token_stride, rotary_head_stride, q_token_stride, q_head_stride, weights_stride,
    heads: tl.constexpr, q_heads: tl.constexpr, interleaved: tl.constexpr,
):  # fmt: skip
    """`rotary` is the attention's, and `q` the indexer's. The results are contiguous."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    channel = tl.arange(0, _ROTARY)[None, :]
    row = tl.load(positions + token) * _ROTARY
    rotary += token * rotary_token_stride + head * rotary_head_stride + channel
    q += token * q_token_stride + head * q_head_stride + channel
    of_attention = tl.load(rotary, head < heads)
    first = tl.load(q, head < q_heads)
    second = tl.load(q + _ROTARY, head < q_heads).to(tl.float32)
    weight = tl.load(weights + token * weights_stride + head, head < q_heads).to(tl.float32)

    of_attention = _rotated(of_attention, angles + row, True)
    first = _rotated(first, q_angles + row, interleaved)
    amax = tl.max(tl.maximum(first.abs(), second.abs()), axis=1, keep_dims=True)
    scale = _power_of_two_above(tl.div_rn(tl.maximum(amax, _LEAST_AMAX), _LARGEST_FP8))
    inverse = tl.div_rn(1.0, scale)

    tl.store(rotary_out + (token * heads + head) * _ROTARY + channel, of_attention, head < heads)
    q_out += (token * q_heads + head) * 2 * _ROTARY + channel
    tl.store(q_out, first * inverse, head < q_heads)
    tl.store(q_out + _ROTARY, second * inverse, head < q_heads)
    tl.store(weights_out + token * q_heads + head, weight * scale * weight_scale, head < q_heads)


def fused_q(*arguments: Any, **options: bool) -> tuple[Tensor, Tensor, Tensor]:
    """In place of vLLM's function: the indexer's query, its weights, and the rotary query."""
    positions, rotary, angles, q, q_angles, _, _, weights, softmax_scale, head_scale = arguments
    if (
        options["quantize_mqa"]
        or not options["has_indexer"]
        or not rotary.shape[2] == q_angles.shape[1] == q.shape[2] // 2 == _ROTARY.value
    ):
        return stock.fused_q(*arguments, **options)
    tokens, heads, _ = rotary.shape
    q_heads = q.shape[1]
    rotary_out = rotary.new_empty(rotary.shape)
    q_out = q.new_empty(q.shape, dtype=FP8)
    weights_out = weights.new_empty(weights.shape, dtype=torch.float32)
    _prepare[tokens, -(-max(heads, q_heads) // _HEADS.value)](
        positions, rotary, angles, rotary_out, q, q_angles, q_out, weights, weights_out,
        softmax_scale * head_scale, *rotary.stride()[:2], *q.stride()[:2], weights.stride(0),
        heads, q_heads, options["index_rope_interleave"],
        launch_pdl=True,
    )  # fmt: skip
    return q_out, weights_out, rotary_out
