"""The problems that are bounded, and the slice of each that is simulated."""

from dataclasses import replace
from functools import partial

from .problem import LATENT, ROTARY, Case, Problem, sliced

_LATENT_DIMS = LATENT + ROTARY, LATENT
_NO_ROTARY = LATENT, LATENT
_MHA = 32, 32


def _one_kv_head(whole: Problem, requests: int) -> Case:
    return sliced(whole, requests=requests, heads=whole.heads // whole.kv_heads, kv_heads=1)


def _prompts(kind: str, requests: int, tokens: int, heads: tuple[int, int], **options) -> Case:
    return _one_kv_head(Problem(kind, requests, tokens, tokens, *heads, **options), requests=1)


def _unmasked(requests: int, tokens: int, heads: int, rows: int, **options) -> Case:
    """Every row does the same work, so the slice is whole tiles of one head."""
    whole = Problem("forward", requests, tokens, tokens, heads, heads, causal=False, **options)
    return sliced(whole, requests=1, queries=rows, heads=1, kv_heads=1)


def _decode(requests: int, heads: tuple[int, int], page: int = 16, **options) -> Case:
    whole = Problem("forward", requests, 1, 4096, *heads, page=page, **options)
    return _one_kv_head(whole, requests=2)


def _mla(requests: int, keys: int, heads: int, tokens: int = 1, page: int = 64, **options) -> Case:
    options = {"dims": _LATENT_DIMS, "page": page} | options
    whole = Problem("mla", requests, tokens, keys, heads, **options)
    return sliced(whole, requests=2)


def _sparse(requests: int, heads: int, tokens: int = 1, **options) -> Case:
    options = {"dims": _LATENT_DIMS, "causal": False} | options
    whole = Problem("sparse", requests, tokens, 2048, heads, **options)
    return sliced(whole, requests=1, queries=2) if tokens > 1 else sliced(whole, requests=2)


def _paged_logits(requests: int, keys: int, tokens: int) -> Case:
    options = {"dims": (128, 0), "causal": False, "fp8": True, "page": 64}
    return sliced(Problem("paged logits", requests, tokens, keys, 64, **options), requests=1)


def _ragged_logits(keys: int, heads: int, causal: bool = False) -> Case:
    """Under a mask, the slice is the last tokens, which are taken to see every key."""
    whole = Problem("ragged logits", 1, 4096, keys, heads, dims=(128, 0), causal=causal, fp8=True)
    return Case(whole, replace(whole, queries=512 // heads, causal=False))


_prefill, _backward = partial(_prompts, "forward"), partial(_prompts, "backward")

BLACKWELL = {
    "prefill/d64-2k": _prefill(8, 2048, _MHA, dims=(64, 64)),
    "prefill/d96-2k": _prefill(8, 2048, _MHA, dims=(96, 96)),
    "prefill/d128-2k": _prefill(8, 2048, _MHA),
    "prefill/d128-4k-full": _unmasked(4, 4096, 32, rows=512),
    "prefill/d128-gqa-1k": _prefill(16, 1024, (32, 8)),
    "prefill/d256-2k": _prefill(8, 2048, _MHA, dims=(256, 256)),
    "prefill/d192-128-1k": _prefill(16, 1024, _MHA, dims=(192, 128)),
    "prefill/d192-128-4k-full": _unmasked(4, 4096, 32, rows=512, dims=(192, 128)),
    "prefill/fp8-d128-2k": _prefill(8, 2048, _MHA, fp8=True),
    "decode/d64": _decode(128, (64, 8), dims=(64, 64)),
    "decode/d128": _decode(128, (64, 8)),
    "decode/d256": _decode(128, (16, 2), dims=(256, 256)),
    "decode/fp8-d128": _decode(128, (64, 8), fp8=True),
    "mla/h16": _mla(296, 2048, 16, page=128),
    "mla/h64": _mla(296, 2048, 64, page=128),
    "mla/h128": _mla(296, 2048, 128, page=128),
    "mla/fp8-h16": _mla(296, 2048, 16, page=128, fp8=True),
    "mla/fp8-h128": _mla(296, 2048, 128, page=128, fp8=True),
    "mla/256-h32": _mla(296, 2048, 32, page=128, dims=(256 + ROTARY, 256)),
    "mla/fp8-cache-h16": _mla(296, 2048, 16, page=128, quantised="512+64_e4m3"),
    "mla/fp8-cache-h64": _mla(296, 2048, 64, page=128, quantised="512+64_e4m3"),
    "mla/v32-h64": _mla(296, 2048, 64, page=128, quantised="v32"),
    "sparse/prefill-h64": _sparse(1, 64, tokens=4096),
    "sparse/prefill-h128": _sparse(1, 128, tokens=4096),
    "sparse/512-h128": _sparse(1, 128, tokens=4096, dims=_NO_ROTARY),
    "sparse/fp8-h64": _sparse(296, 64, quantised="v32"),
    "sparse/fp8-h128": _sparse(296, 128, quantised="v32"),
    "sparse/v4-h64": _sparse(296, 64, quantised="v4", dims=_NO_ROTARY),
    "sparse/v4-h128": _sparse(296, 128, quantised="v4", dims=_NO_ROTARY),
    "sparse/e4m3-h64": _sparse(296, 64, fp8=True),
    "sparse/e4m3-h128": _sparse(296, 128, fp8=True),
    "backward/d64-2k": _backward(8, 2048, _MHA, dims=(64, 64)),
    "backward/d128-2k": _backward(8, 2048, _MHA),
    "backward/d128-1k-full": _backward(16, 1024, _MHA, causal=False),
    "backward/d192-128-2k": _backward(8, 2048, _MHA, dims=(192, 128)),
    "backward/d256-2k": _backward(8, 2048, _MHA, dims=(256, 256)),
    "indexer/paged": _paged_logits(74, 16384, tokens=1),
    "indexer/paged-q2": _paged_logits(74, 16384, tokens=2),
    "indexer/ragged-h64": _ragged_logits(8192, heads=64),
    "indexer/ragged-h32": _ragged_logits(8192, heads=32),
}

#: Cases of `benchmarks/cases.py`, by their names there, and the calls that each times.
HOPPER = {
    "unpaged/mha-8k-full": [_unmasked(4, 8192, 16, rows=384)],
    "unpaged/gqa-1k": [_prefill(16, 1024, (32, 8))],
    "fp8/mha-8k-full": [_unmasked(4, 8192, 16, rows=384, fp8=True)],
    "page-1/decode-b64-4k": [_decode(64, (32, 8), page=1, causal=False)],
    "train/d64-b8-2k": [x(8, 2048, _MHA, dims=(64, 64)) for x in (_prefill, _backward)],
    "mla-long/h128-b128-4k": [_mla(128, 4096, 128)],
    "mla-long/h128-b128-4k-q2": [_mla(128, 4096, 128, tokens=2)],
    "mla-long/h16-b128-4k": [_mla(128, 4096, 16)],
    "mla-long/h16-b8-8k": [_mla(8, 8192, 16)],
    "mla-fp8/h128-b128-4k": [_mla(128, 4096, 128, fp8=True)],
    "mla-fp8/h16-b128-4k": [_mla(128, 4096, 16, fp8=True)],
    "sparse-fp8/h128-b128-q2": [_sparse(128, 128, tokens=2, quantised="v32")],
    "sparse-fp8/h64-b64": [_sparse(64, 64, quantised="v32")],
    "sparse-prefill/h128": [_sparse(1, 128, tokens=4096)],
    "indexer/paged-b64-32k": [_paged_logits(64, 32768, tokens=1)],
    "indexer/ragged-4k-of-32k": [_ragged_logits(32768, heads=64, causal=True)],
}
