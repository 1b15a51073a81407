"""Seeded random shapes that show whether a gain is general. Never tune on them."""

import random
from collections.abc import Callable
from functools import partial

from .attention_cases import dense, ragged, train
from .case import Case
from .latent_cases import mla, sparse_decode

COUNT = 40
_GROUPS = 1, 4, 5, 7, 8, 12
_MOST_KEYS = 1 << 19  # of a batch


def _odd(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform."""
    return int(low * (max(high, low) / low) ** rng.random()) | 1


def _draw(rng: random.Random, kind: str) -> tuple[str, Callable[[], Case]]:
    kv_heads, dim = rng.choice((1, 2, 4, 8)), rng.choice((64, 128, 128, 256))
    heads, batch = (kv_heads * rng.choice(_GROUPS), kv_heads), int(513 ** rng.random())
    keys = _odd(rng, 512, min(_MOST_KEYS // batch, 65536))
    latent_heads, tokens = rng.choice((8, 16, 20, 32, 64, 128)), rng.choice((1, 1, 2, 3))
    lengths = [_odd(rng, keys // 4, keys) for _ in range(batch)]
    grouping = f"h{heads[0]}-{kv_heads}-d{dim}"
    if kind == "decode":
        call = partial(dense, batch, 1, keys, heads, (dim, dim), causal=False, page=64)
        return f"b{batch}-{keys}-{grouping}", call
    if kind == "mixed":
        queries = [_odd(rng, 64, min(lengths[0], 4096)), *[1] * (batch - 1)]
        return f"b{batch}-{keys}-q{queries[0]}", partial(ragged, queries, lengths, page=64)
    if kind == "mla":
        call = partial(mla, lengths, latent_heads, tokens)
        return f"b{batch}-{keys}-h{latent_heads}-q{tokens}", call
    if kind == "sparse":
        call = partial(sparse_decode, batch := min(batch, 128), latent_heads, tokens)
        return f"b{batch}-h{latent_heads}-q{tokens}", call
    keys = _odd(rng, 300, 12000)
    batch = min(batch, 32768 // keys)
    call = partial(dense, batch, keys, keys, heads, (dim, dim), fp8=kind == "fp8")
    if kind == "train":
        call = partial(train, batch, keys, heads, dim, causal=True)
    return f"b{batch}-{keys}-{grouping}", call


def cases() -> dict[str, Callable[[], Case]]:
    rng, found = random.Random(0), {}
    kinds = ["prefill", "decode", "mla"] * 2 + ["mixed", "sparse", "fp8", "train"]
    for kind in kinds * (COUNT // len(kinds)):
        name, make = _draw(rng, kind)
        found[f"held-out/{kind}-{name}"] = make
    return dict(sorted(found.items()))
