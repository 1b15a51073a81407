"""The indexer's cases of `cute-attention selftest`. Triton compiles their kernels as they run."""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.runtime.spec import Spec
from cute_mla_decode.dense import CACHE_FORMATS

from .. import reference
from .._ops import indexer

FP8, DIM = torch.float8_e4m3fn, 128
LIMITS = {torch.float32: 1e-3, torch.bfloat16: 5e-3}
_MX = ", UE8M0 and bf16"  # the formats of vLLM on Blackwell


def _ue8m0(*shape: int, device: str) -> Tensor:
    return torch.randint(125, 130, shape, device=device).mul(0x01010101).int()


def _judge_logits(out: Tensor, exact: Tensor) -> str:
    seen, limit = exact != -torch.inf, LIMITS[out.dtype]
    error, norm = (x.where(seen, 0).norm(dim=1) for x in (out - exact, exact))
    overall, rows_hold = float(error.norm() / norm.norm()), bool((error <= 3 * limit * norm).all())
    ends_hold = torch.equal(out != -torch.inf, seen)
    if overall <= limit and rows_hold and ends_hold:
        return f"ok, error {overall:.1e}"
    return f"WRONG: error {overall:.1e}, rows hold: {rows_hold}, ends hold: {ends_hold}"


def _judge_bits(*pairs: tuple[Tensor, Tensor]) -> str:
    wrong = [int((ours != exact).sum()) for ours, exact in pairs]
    return f"WRONG: {wrong} entries differ" if any(wrong) else "ok, exact"


class PagedLogits(NamedTuple):
    heads: int
    tokens: int
    page: int
    mx: bool = False  # also with each token in a row of its own, as vLLM has them there

    def __str__(self) -> str:
        shape = f"{self.tokens} x {self.heads} heads, pages of {self.page}"
        return f"paged_mqa_logits {shape}{_MX * self.mx}:"

    def specs(self, arch: str) -> list[Spec]:
        return []

    def verdict(self, device: str, tokens: int = 200_000) -> str:
        torch.manual_seed(0)
        lengths = torch.tensor([tokens, 0, tokens // 2 + 7, 33], device=device).int()
        width = -(-tokens // self.page)
        cache = torch.full((4 * width, self.page, 1, DIM + 4), 0xFF, device=device).byte()  # NaN
        used = torch.arange(width * self.page, device=device) < lengths[:, None]
        slots = used.flatten().nonzero()[:, 0]
        options: dict[str, Any] = {"scale_format": "ue8m0" if self.mx else "float32"}
        keys = torch.randn(len(slots), DIM, device=device)
        reference.append_indexer_cache(cache, keys, slots, **options)
        table = torch.arange(len(cache), device=device).int().flip(0).view(4, width)
        q = torch.randn(4, self.tokens, self.heads, DIM, device=device).to(FP8)
        weights = torch.randn(4 * self.tokens, self.heads, device=device)
        if self.mx:
            rows = torch.arange(4, device=device).repeat_interleave(self.tokens)
            q, weights = q.view(-1, 1, self.heads, DIM), weights.bfloat16()
            lengths, table = lengths[rows], table[rows]
            options |= {"q_scale": _ue8m0(*weights.shape, device=device), "requests": rows.int()}
        parts = torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else 2
        schedule = reference.get_paged_mqa_logits_metadata(lengths, self.page, parts)
        rest = cache.flip(0), weights, lengths, table, schedule, tokens
        exact = reference.paged_mqa_logits(q.double(), *rest, **options)
        return _judge_logits(indexer.paged_mqa_logits(q, *rest, clean=True, **options), exact)


class RaggedLogits(NamedTuple):
    heads: int
    mx: bool = False

    def __str__(self) -> str:
        return f"mqa_logits {self.heads} heads{_MX * self.mx}:"

    def specs(self, arch: str) -> list[Spec]:
        return []

    def verdict(self, device: str, tokens: int = 30_000) -> str:
        """Two requests, with NaN between them."""
        torch.manual_seed(0)
        row = torch.arange(tokens // 100 + 1, device=device).int()
        starts = row * 2 // len(row) * (tokens // 2)
        q, k = (torch.randn(*n, DIM, device=device) for n in ((len(row), self.heads), (tokens,)))
        k[tokens // 2 - 5 : tokens // 2] = torch.nan
        scales, weights = 0.5 + torch.rand(tokens, device=device), torch.randn(q.shape[:2])
        if self.mx:
            scales, weights = _ue8m0(tokens, device=device), weights.bfloat16()
        rest = k.to(FP8), scales, weights.to(device), starts, starts + tokens // 3 + row
        exact = reference.mqa_logits(q.to(FP8).double(), *rest)
        return _judge_logits(indexer.mqa_logits(q.to(FP8), *rest, clean=True), exact)


class TopK(NamedTuple):
    k: int
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return f"topk_indices of {self.k}{', bf16' * (self.dtype == torch.bfloat16)}:"

    def specs(self, arch: str) -> list[Spec]:
        return []

    def verdict(self, device: str, tokens: int = 70_000) -> str:
        """Rows of every length, of which some are full of ties. A few alone are cut into parts."""
        torch.manual_seed(0)
        logits = torch.randn(tokens // 200 + 4, tokens, device=device).to(self.dtype)
        logits[::3] = logits[::3].round()
        lengths = (tokens * torch.linspace(1, 0, len(logits), device=device) ** 2).int()
        table = torch.randperm(tokens, device=device).int()[None]
        options: dict[str, Any] = {"page_table": table, "page_size": 16}
        ours = indexer.topk_indices(logits, lengths, self.k, **options)
        few = indexer.topk_indices(logits[:3], lengths[:3], self.k, **options)
        exact = reference.topk_indices(logits, lengths, self.k, **options)
        narrow = logits[:, : self.k], lengths.clamp(max=self.k), self.k
        kept = indexer.topk_indices(*narrow), reference.topk_indices(*narrow)
        return _judge_bits((ours, exact), (few, exact[:3]), kept)


class Appends(NamedTuple):
    power_of_two: bool

    def __str__(self) -> str:
        return f"cache writes, {'power-of-two' if self.power_of_two else 'exact'} scales:"

    def specs(self, arch: str) -> list[Spec]:
        return []

    def verdict(self, device: str, tokens: int = 5000) -> str:
        torch.manual_seed(0)
        rows, pairs, pages = tokens // 50 + 3, [], tokens // 3200 + 1
        slots = torch.randperm(64 * pages + 9, device=device)[:rows] - 1
        for name, size, width, options in (
            ("append_indexer_cache", 132, DIM, {}),
            ("append_indexer_cache", 132, DIM, {"scale_format": "ue8m0"}),
            ("append_mla_cache", 656, 576, {}),
        ):
            new = torch.randn(rows, width, device=device).bfloat16()
            ours, exact = torch.zeros(2, pages, 64, size, dtype=torch.uint8, device=device)
            for module, cache in ((indexer, ours), (reference, exact)):
                append = getattr(module, name)
                append(cache, new, slots, power_of_two_scales=self.power_of_two, **options)
            pairs.append((ours, exact))
        return _judge_bits(*pairs)


class LatentAppend(NamedTuple):
    name: str

    def __str__(self) -> str:
        return f"writes to a {self.name} cache:"

    def specs(self, arch: str) -> list[Spec]:
        return []

    def verdict(self, device: str, tokens: int = 5000) -> str:
        torch.manual_seed(0)
        row, count, pages = CACHE_FORMATS[self.name], tokens // 50 + 3, tokens // 3200 + 1
        slots = torch.randperm(64 * pages + 9, device=device)[:count] - 1
        new = torch.randn(count, row.key, device=device).bfloat16()
        dtype = torch.uint8 if row.is_quantised else new.dtype
        ours, exact = torch.zeros(2, pages, 64, row.width, dtype=dtype, device=device)
        for module, cache in ((indexer, ours), (reference, exact)):
            module.append_mla_cache(cache, new, slots, kv_format=self.name)
        return _judge_bits((ours, exact))


class Metadata(NamedTuple):
    parts: int

    def __str__(self) -> str:
        return f"a schedule of {self.parts} parts, and a page table from lists:"

    def specs(self, arch: str) -> list[Spec]:
        return []

    def verdict(self, device: str, tokens: int = 10_000) -> str:
        torch.manual_seed(0)
        lengths = torch.randint(-500, 3000, (tokens,), device=device).int()
        indptr = lengths[: tokens // 50].abs().cumsum(0).int() // 100
        calls = {
            "get_paged_mqa_logits_metadata": (lengths, 64, self.parts),
            "page_table_from_csr": (indptr, lengths, 20),
        }
        return _judge_bits(
            *((getattr(indexer, f)(*x), getattr(reference, f)(*x)) for f, x in calls.items())
        )


def cases(
    quick: bool,
) -> list[PagedLogits | RaggedLogits | TopK | Appends | LatentAppend | Metadata]:
    heads, pages = ([64], [64]) if quick else ([8, 32, 64], [32, 64, 128])
    return [
        Metadata(132),
        *map(Appends, (False, True)),
        *map(LatentAppend, ["512+64_e4m3", "v4"] if quick else CACHE_FORMATS),
        *(PagedLogits(*case) for case in product(heads, (1, 2, 3), pages)),
        *map(RaggedLogits, sorted({32, *heads})),  # on Hopper, 32 and 64 have different kernels
        *(PagedLogits(count, tokens=3, page=64, mx=True) for count in heads),
        *(RaggedLogits(count, mx=True) for count in heads),
        *map(TopK, [2048] if quick else [512, 2048]),
        TopK(2048, torch.bfloat16),
    ]
