"""Well-known sparse masks. Their operators mean the same in PyTorch and in CuTe DSL."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .case import int32, serving_lengths

_BLOCK = 128


class Mask(NamedTuple):
    name: str
    #: Of a query, a key, and a function that reads the table.
    sees: Callable[[Any, Any, Callable[[Any], Any]], Any]
    table: Tensor


def _near(a: Any, b: Any, reach: int) -> Any:
    return (a - b <= reach) & (b - a <= reach)


def documents(tokens: int) -> Mask:
    """Causal within each. The table has each token's first of its document."""
    lengths = serving_lengths(64, median=tokens // 16, longest=tokens // 2)
    starts = int32([0, *accumulate(lengths)])
    index = torch.arange(tokens, device="cuda", dtype=torch.int32)
    first = starts[torch.searchsorted(starts, index, right=True) - 1]
    return Mask("documents", lambda q, k, table: (k <= q) & (k >= table(q)), first)


def prefix_lm(tokens: int) -> Mask:
    return Mask("prefix-lm", lambda q, k, _: (k <= q) | (k < tokens // 5), int32([0]))


def global_tokens(tokens: int) -> Mask:
    """A window of a sixteenth of the tokens, and the first 64 see and are seen by all."""
    return Mask(
        "global", lambda q, k, _: _near(q, k, tokens // 32) | (q < 64) | (k < 64), int32([0])
    )


def neighbourhood(tokens: int, axes: int) -> Mask:
    """In an image or a video with equal sides, a quarter of each."""
    side = math.ceil(tokens ** (1 / axes) - 1e-9)

    def sees(q: Any, k: Any, _: Any) -> Any:
        seen = _near(q % side, k % side, side // 8)
        for axis in range(1, axes):
            seen = seen & _near(q // side**axis % side, k // side**axis % side, side // 8)
        return seen

    return Mask(f"{axes}d", sees, int32([0]))


def tree(tokens: int) -> Mask:
    """Six branches share a prefix of a quarter of the tokens."""
    prefix, branch = tokens // 4, max(tokens // 8, 1)
    return Mask(
        "tree", lambda q, k, _: (k <= q) & ((k < prefix) | (k // branch == q // branch)), int32([0])
    )


def random_blocks(tokens: int) -> Mask:
    """A tenth of the blocks, the diagonal among them."""
    side = -(-tokens // _BLOCK)
    noise = torch.rand(side, side, generator=torch.Generator().manual_seed(0)).fill_diagonal_(-1)
    chosen = noise.argsort(-1).argsort(-1) < max(round(side / 10), 1)
    table = int32(chosen.flatten().tolist())
    return Mask("tenth", lambda q, k, at: at(q // _BLOCK * side + k // _BLOCK) > 0, table)


#: A case's mask, its tokens and its batch.
SIZES: dict[str, tuple[Callable[[int], Mask], int, int]] = {
    "documents-4k": (documents, 4096, 8),
    "documents-32k": (documents, 32768, 1),
    "documents-128k": (documents, 131072, 1),
    "prefix-lm-8k": (prefix_lm, 8192, 2),
    "global-32k": (global_tokens, 32768, 1),
    "image-16k": (partial(neighbourhood, axes=2), 16384, 1),
    "video-32k": (partial(neighbourhood, axes=3), 32768, 1),
    "video-27k": (partial(neighbourhood, axes=3), 30**3, 1),  # its sides are no power of two
    "tree-8k": (tree, 8192, 2),
    "tenth-32k": (random_blocks, 32768, 1),
}
