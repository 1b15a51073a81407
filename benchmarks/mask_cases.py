"""Block masks, beside FlexAttention and FlashAttention-4. Every side builds its mask in advance."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from cute_attention import attention

from . import gpu
from .case import Call, Case, error_share, randn, relative_error, same_output, size
from .masks import Mask
from .peers import fa4_masks

_DIM = _BLOCK = 128
_CHECKED_ROWS = 64
_GRADIENT_LIMIT = 1e-2
_PASSES = 3.5  # a training step's FLOPs over the forward pass's
_COUNTED_SCORES = 1 << 26  # at a time


def _visible_scores(sees: Callable[[Tensor, Tensor], Tensor], tokens: int) -> Tensor:
    """How many each block of 128 by 128 has. PyTorch's builder takes minutes over some masks."""
    index = torch.arange(tokens + -tokens % _BLOCK, device="cuda", dtype=torch.int32)
    exists, inside = index < tokens, index.clamp(max=tokens - 1)
    counts = []
    for rows in index.split(max(_COUNTED_SCORES // len(index) // _BLOCK, 1) * _BLOCK):
        seen = sees(inside[rows, None], inside) & exists[rows, None] & exists
        counts.append(seen.view(-1, _BLOCK, len(index) // _BLOCK, _BLOCK).sum((1, 3)))
    return torch.cat(counts)


def _lists(flags: Tensor) -> tuple[Tensor, Tensor]:
    """As PyTorch has them: how many blocks each row flags, and all blocks, those first."""
    order = flags.int().argsort(descending=True, stable=True)
    return flags.sum(-1).int()[None, None], order.int()[None, None]


def _exact_rows(
    q: Tensor, k: Tensor, v: Tensor, sees: Callable[[Tensor, Tensor], Tensor], rows: Tensor
) -> Tensor:
    """In float64, for the last request and head. It shares no code with the library."""
    key = torch.arange(k.shape[1], device="cuda")
    scores = q[-1, rows, -1].double() @ k[-1, :, -1].double().T / math.sqrt(_DIM)
    weights = scores.masked_fill(~sees(rows[:, None], key), -math.inf).softmax(-1)
    return weights @ v[-1, :, -1].double()


def masked(
    make: Callable[[int], Mask],
    tokens: int,
    batch: int = 1,
    heads: tuple[int, int] = (16, 16),
    trains: bool = False,
) -> Case:
    torch.compiler.reset()  # after eight compiles, FlexAttention would run uncompiled
    mask = make(tokens)
    q, k, v = (randn(batch, tokens, n, _DIM).requires_grad_(trains) for n in (*heads, heads[1]))
    gradient = randn(*q.shape)

    def sees(query: Any, key: Any) -> Any:
        return mask.sees(query, key, mask.table.__getitem__)

    visible = _visible_scores(sees, tokens)

    def blocks(block_size: tuple[int, int] = (_BLOCK, _BLOCK)) -> BlockMask:
        joined = block_size[0] // _BLOCK
        counts = pad(visible, (0, 0, 0, -len(visible) % joined)).unflatten(0, (-1, joined)).sum(1)
        is_full = counts == math.prod(block_size)
        return BlockMask.from_kv_blocks(
            *_lists((counts > 0) & ~is_full),
            *_lists(is_full),
            BLOCK_SIZE=block_size,
            mask_mod=lambda b, h, query, key: sees(query, key),
            seq_lengths=(tokens, tokens),
        )

    def call_of(forward: Callable[..., Tensor]) -> Call:
        if trains:
            return lambda: torch.autograd.grad(forward(q, k, v), (q, k, v), gradient)
        return partial(forward, q, k, v)

    def flex() -> Call:
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        run = partial(compiled, block_mask=blocks(), enable_gqa=True)
        return call_of(lambda *qkv: run(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2))

    def check(result: Any) -> float:
        rows = torch.linspace(0, tokens - 1, _CHECKED_ROWS, device="cuda").long().unique()
        exact = _exact_rows(q, k, v, sees, rows)
        if not trains:
            return error_share(result[-1, rows, -1], exact, q.dtype)
        (wanted,) = torch.autograd.grad(exact, q, gradient[-1, rows, -1].double())
        return relative_error(result[0][-1, rows, -1], wanted[-1, rows, -1]) / _GRADIENT_LIMIT

    def same_gradients(theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> float:
        errors = [relative_error(*pair) for pair in zip(theirs, ours, strict=True)]
        return float(torch.tensor(errors).max()) / (2 * _GRADIENT_LIMIT)

    own_blocks = blocks((256 if gpu.is_blackwell() else 128, 128))
    passes = _PASSES if trains else 1
    return Case(
        flops=passes * 4 * _DIM * batch * heads[0] * int(visible.sum()),
        bytes=size(q, q, k, v) * (1 + trains),
        peers={"flex": flex, "fa4": lambda: call_of(fa4_masks.bound(mask, blocks, trains))},
        ours=call_of(partial(attention, block_mask=own_blocks)),
        check=check,
        compare=same_gradients if trains else same_output(q.dtype),
    )
