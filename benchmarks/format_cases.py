"""Latent attention in other widths and formats than DeepSeek-V3's, over heads and batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from .case import Case
from .latent_cases import V4_TOP_K, V4_WINDOW, deepseek_v4_decode, sparse_prefill
from .serving_cases import serving
from .serving_shapes import MLA, fp8_cache

_HEADS, _BATCHES = (16, 64, 128), (1, 16, 128)
_KEYS = 4096  # of a request
_NO_ROTARY = replace(MLA, qk_dim=512)  # GLM-5.3-Flash
_RANK_256 = replace(MLA, qk_dim=320, v_dim=256)  # Mistral Small 4
_MODELS = {
    "512+0": _NO_ROTARY,
    "256+64": _RANK_256,
    "fp8-cache": fp8_cache(MLA),
    "sparse-512+0": replace(_NO_ROTARY, kind="sparse"),
    "sparse-256+64": replace(_RANK_256, kind="sparse"),
}


def cases() -> dict[str, Callable[[], Case]]:
    found: dict[str, Callable[[], Case]] = {}
    for (name, model), heads, batch in product(_MODELS.items(), _HEADS, _BATCHES):
        shape = replace(model, heads=heads).of([1] * batch, [_KEYS] * batch)
        found[f"formats/{name}-h{heads}-b{batch}"] = partial(serving, shape)
    for heads, batch in product(_HEADS, _BATCHES):
        found[f"formats/v4-h{heads}-b{batch}"] = partial(deepseek_v4_decode, batch, heads)
    for heads in _HEADS:
        keys = {"width": 512, "top_k": V4_WINDOW + V4_TOP_K}
        found[f"formats/v4-prefill-h{heads}"] = partial(sparse_prefill, 2048, heads, **keys)
    return found
