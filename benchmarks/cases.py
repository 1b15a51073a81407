"""Every case by name. Inputs are made only when a case runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import format_cases, held_out, masks, serving_shapes, sparse_step_cases
from .attention_cases import dense, ragged, variant
from .case import Case, randn, serving_lengths, size
from .indexer_cases import indexer_metadata, paged_logits, ragged_logits, top_k
from .latent_cases import mla, sparse_decode, sparse_prefill
from .mask_cases import masked
from .serving_cases import serving
from .serving_shapes import LLAMA

PROMPTS = serving_lengths(32, 1024, 16384)
CONTEXTS = serving_lengths(64, 4096, 65536)
MIXED = [2048] + [1] * 64, [8192, *CONTEXTS]


def decode(batch: int, keys: int, page: int = 64, **options: Any) -> Case:
    return dense(batch, 1, keys, (32, 8), causal=False, page=page, **options)


def matmul(side: int) -> Case:
    square = randn(side, side)
    return Case(2 * side**3, 0, {"torch": lambda: partial(square.matmul, square)})


def read(elements: int) -> Case:
    values = randn(elements)
    return Case(0, size(values), {"torch": lambda: values.sum})


CASES: dict[str, Callable[[], Case]] = {
    "ceiling/matmul": lambda: matmul(8192),
    "ceiling/read": lambda: read(1 << 29),
    "ceiling/launch": lambda: read(1),
    **{name: partial(serving, shape) for name, shape in serving_shapes.SHAPES.items()},
    "unpaged/mha-8k-full": lambda: dense(4, 8192, 8192, (16, 16), causal=False),
    "unpaged/mha-8k": lambda: dense(4, 8192, 8192, (16, 16)),
    "unpaged/gqa-16k": lambda: dense(1, 16384, 16384, (32, 8)),
    "unpaged/gqa-1k": lambda: dense(16, 1024, 1024, (32, 8)),
    "unpaged/gqa-tp8-4k": lambda: dense(1, 4096, 4096, (8, 1)),
    "unpaged/d64-4k": lambda: dense(4, 4096, 4096, (64, 8), (64, 64)),
    "unpaged/d256-8k": lambda: dense(2, 8192, 8192, (16, 8), (256, 256)),
    "unpaged/d192-128-8k": lambda: dense(2, 8192, 8192, (16, 16), (192, 128)),
    "unpaged/chunk-512-of-32k": lambda: dense(1, 512, 32768, (32, 8)),
    "unpaged/ragged": lambda: ragged(PROMPTS, PROMPTS),
    "page-1/mixed": lambda: ragged(*MIXED, page=1),
    "page-1/decode-b64-4k": lambda: decode(64, 4096, page=1),
    "page-1/decode-b1-64k": lambda: decode(1, 65536, page=1),
    "page-1/decode-ragged": lambda: ragged([1] * 64, CONTEXTS, page=1),
    "invariant/mixed": lambda: ragged(*MIXED, page=64, batch_invariant=True),
    "invariant/decode-b1-64k": lambda: decode(1, 65536, batch_invariant=True),
    "wide/d512-4k": lambda: dense(1, 4096, 4096, (16, 4), (512, 512)),
    "fp8/mha-8k-full": lambda: dense(4, 8192, 8192, (16, 16), causal=False, fp8=True),
    "fp8/gqa-16k": lambda: dense(1, 16384, 16384, (32, 8), fp8=True),
    "fp8/d256-8k": lambda: dense(2, 8192, 8192, (16, 8), (256, 256), fp8=True),
    "fp8-sharp/gqa-16k": lambda: dense(1, 16384, 16384, (32, 8), fp8=True, spread=2.5),
    "variant/window-1k": lambda: variant("window"),
    "variant/alibi": lambda: variant("alibi"),
    "variant/softcap": lambda: variant("softcap"),
    **{f"mask/{name}": partial(masked, *x) for name, x in masks.SIZES.items()},
    **{f"mask-train/{name}": partial(masked, *x, trains=True) for name, x in masks.SIZES.items()},
    "unpaged/mha-32k-full": lambda: dense(1, 32768, 32768, (16, 16), causal=False),  # `tenth-32k`
    "mla-long/h128-b128-4k": lambda: mla([4096] * 128, 128),
    "mla-long/h128-b128-4k-q2": lambda: mla([4096] * 128, 128, tokens=2),
    "mla-long/h64-b64-8k": lambda: mla([8192] * 64, 64),
    "mla-long/h16-b128-4k": lambda: mla([4096] * 128, 16),
    "mla-long/h16-b32-8k-q4": lambda: mla([8192] * 32, 16, tokens=4),
    "mla-long/h16-b8-8k": lambda: mla([8192] * 8, 16),
    "mla-long/h16-b1-64k": lambda: mla([65536], 16),
    "mla-long/h16-ragged": lambda: mla(CONTEXTS, 16),
    "mla-fp8/h128-b128-4k": lambda: mla([4096] * 128, 128, fp8=True),
    "mla-fp8/h16-b128-4k": lambda: mla([4096] * 128, 16, fp8=True),
    "mla-pages/h128-b128-4k-p16": lambda: mla([4096] * 128, 128, page=16),
    "mla-pages/h128-b128-4k-p1": lambda: mla([4096] * 128, 128, page=1),
    "mla-pages/h16-b128-4k-p16": lambda: mla([4096] * 128, 16, page=16),
    "mla-pages/h16-b128-4k-p1": lambda: mla([4096] * 128, 16, page=1),
    "mla-invariant/h128-b128-4k": lambda: mla([4096] * 128, 128, batch_invariant=True),
    "mla-invariant/h16-ragged": lambda: mla(CONTEXTS, 16, batch_invariant=True),
    "mla-invariant/h16-b1-64k": lambda: mla([65536], 16, batch_invariant=True),
    "sparse-fp8/h128-b128-q2": lambda: sparse_decode(128, 128, tokens=2),
    "sparse-fp8/h64-b64": lambda: sparse_decode(64, 64),
    "sparse-fp8/h16-b64": lambda: sparse_decode(64, 16),
    "sparse-fp8/h16-b4": lambda: sparse_decode(4, 16),
    "sparse-prefill/h128": lambda: sparse_prefill(4096, 128),
    "sparse-prefill/h16": lambda: sparse_prefill(4096, 16),
    **format_cases.cases(),
    "indexer/metadata-b64": lambda: indexer_metadata(64),
    "indexer/metadata-b4096": lambda: indexer_metadata(4096),
    "indexer/paged-b1-32k": lambda: paged_logits([32768], tokens=1),
    "indexer/paged-b16-8k": lambda: paged_logits([8192] * 16, tokens=1),
    "indexer/paged-ragged": lambda: paged_logits(CONTEXTS, tokens=1),
    "indexer/paged-b64-32k": lambda: paged_logits([32768] * 64, tokens=1),
    "indexer/paged-b64-32k-q2": lambda: paged_logits([32768] * 64, tokens=2),
    "indexer/ragged-4k-of-32k": lambda: ragged_logits(4096),
    **sparse_step_cases.cases(),
    # Ten times the context or batch of a case above. TFLOPS and GB/s should not fall.
    "tenfold/gqa-1k": lambda: dense(160, 1024, 1024, (32, 8)),
    "tenfold/chunk-512-of-320k": lambda: dense(1, 512, 327680, (32, 8)),
    "tenfold/decode-b640-2k": lambda: serving(LLAMA.of([1] * 640, [2048] * 640)),
    "tenfold/decode-b1-320k": lambda: serving(LLAMA.of([1], [327680])),
    "tenfold/mla-h16-b1280-4k": lambda: mla([4096] * 1280, 16),
    "tenfold/mla-h16-b1-640k": lambda: mla([655360], 16),
    "tenfold/sparse-prefill-h16": lambda: sparse_prefill(40960, 16),
    "tenfold/indexer-b1-320k": lambda: paged_logits([327680], tokens=1),
    "tenfold/indexer-b160-8k": lambda: paged_logits([8192] * 160, tokens=1),
    "tenfold/topk-b1-320k": lambda: top_k(1, 327680),
    "tenfold/topk-b640-32k": lambda: top_k(640),
    **held_out.cases(),
}
