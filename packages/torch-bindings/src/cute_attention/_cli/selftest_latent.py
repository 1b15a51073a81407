"""The cases of `cute-attention selftest` for latent attention, and for merging results."""

from itertools import product
from typing import Any, NamedTuple

import torch

from cute_core.attention.combine.spec import Combine
from cute_core.runtime.architectures import ARCHITECTURES
from cute_core.runtime.spec import Spec
from cute_mla_decode import dense as latent
from cute_mla_decode import sparse

from .. import reference
from .._ops.merge import merge_states
from .._ops.mla import mla_decode
from .._ops.sparse import sparse_mla
from .._runtime.describe import dtype_name
from .selftest_judge import BF16, FP8, FP16, FP32, judge


class Latent(NamedTuple):
    dtype: torch.dtype
    rows: int
    page: int
    invariant: bool = False

    def __str__(self) -> str:
        layout = f"{self.rows} rows, pages of {self.page}" + ", batch-invariant" * self.invariant
        return f"mla_decode {dtype_name(self.dtype)}, {layout}:"

    def specs(self, arch: str) -> list[Spec]:
        name = dtype_name(self.dtype)
        attend = latent.kernel_spec(arch, name, self.rows, self.page == 1, invariant=self.invariant)
        return [attend, attend.combine]

    def verdict(self, device: str, tokens: int = 16384) -> str:
        torch.manual_seed(0)
        lengths = torch.tensor([tokens, tokens // 2 + 7, 1, 0] * (tokens // 4096 + 1)).int()
        size = -(-tokens // self.page) * self.page
        keys = torch.randn(len(lengths), size, 576, device=device)
        keys *= torch.linspace(4, 0.5, size, device=device)[:, None]
        keys[(torch.arange(size) >= lengths[:, None]).to(device)] = torch.nan
        pages = keys.view(-1, self.page, 576).flip(0).to(self.dtype)
        table = torch.arange(len(pages), device=device).int().flip(0).view(len(lengths), -1)
        heads = self.rows if self.invariant else self.rows // 2  # which then choose the kernel
        q = torch.randn(len(lengths), 2, heads, 576, device=device).to(self.dtype)
        rest = table, lengths.to(device)
        options: dict[str, Any] = {"causal": True, "return_lse": True}
        options["batch_invariant"] = self.invariant
        exact = reference.mla_decode(q.double(), pages.double(), *rest, **options)
        return judge(mla_decode(q, pages, *rest, **options), exact, self.dtype)


class Sparse(NamedTuple):
    dtype: torch.dtype
    heads: int
    packed: bool

    def __str__(self) -> str:
        cache = "FP8 records" if self.packed else "16 bits"
        return f"sparse_mla {dtype_name(self.dtype)} over {cache}, {self.heads} heads:"

    def specs(self, arch: str) -> list[Spec]:
        name = dtype_name(self.dtype)
        cache_format = latent.CACHE_FORMATS["v32" if self.packed else "512+64"]
        attend = sparse.kernel_spec(arch, name, self.heads, cache_format)
        return [attend, attend.combine]

    def verdict(self, device: str, tokens: int = 1500) -> str:
        torch.manual_seed(0)
        keys = torch.randn(tokens, 576, device=device)
        keys *= torch.linspace(4, 0.5, tokens, device=device)[:, None]
        keys[0] = torch.nan
        kv = keys.to(self.dtype)
        if self.packed:  # with these scales, a record's values are exact in 16 bits
            kv, slots = kv.new_empty((tokens, 656), dtype=torch.uint8), torch.arange(tokens)
            reference.append_mla_cache(kv, keys, slots.to(device), power_of_two_scales=True)
        q = torch.randn(tokens // 9, self.heads, 576, device=device).to(self.dtype)
        indices = torch.randint(-tokens // 8, tokens, (len(q), tokens), device=device).int()
        indices = indices.masked_fill(indices == 0, tokens)
        exact_kv = kv if self.packed else kv.double()
        exact = reference.sparse_mla(q.double(), exact_kv, indices, return_lse=True)
        return judge(sparse_mla(q, kv, indices, return_lse=True), exact, self.dtype)


class Format(NamedTuple):
    """A cache in any row of the table of formats, and for `sparse_mla` perhaps a second one."""

    name: str
    dtype: torch.dtype
    heads: int
    is_sparse: bool
    extra: str | None = None

    def __str__(self) -> str:
        caches = self.name + f" and {self.extra}" * bool(self.extra)
        function = "sparse_mla" if self.is_sparse else "mla_decode"
        return f"{function} {dtype_name(self.dtype)} over {caches}, {self.heads} heads:"

    def specs(self, arch: str) -> list[Spec]:
        formats = [latent.CACHE_FORMATS[name] for name in (self.name, self.extra) if name]

        def spec_for(heads: int) -> Any:
            kind = arch, dtype_name(self.dtype), heads
            if self.is_sparse:
                return sparse.kernel_spec(*kind, *formats)
            return latent.kernel_spec(*kind, gathers=False, cache_format=formats[0])

        attend = spec_for(self.heads)
        narrower = [spec_for(x.tile_m) for x in latent.narrowings_of(attend.config)]
        specs = [attend, *narrower]  # a call makes those ready too
        return [*specs, *dict.fromkeys(x.combine for x in specs)]

    def _cache(self, name: str, count: int, device: str) -> torch.Tensor:
        """Pages of 64, with NaN after `count` keys. Quantised ones are exact in 16 bits."""
        row = latent.CACHE_FORMATS[name]
        keys = torch.randn(count, row.key, device=device)
        keys *= torch.linspace(4, 0.5, count, device=device)[:, None]
        dtype = FP8 if row.is_quantised else self.dtype
        cache = keys.new_full((count // 64 + 1, 64, row.width), torch.nan).to(dtype)
        reference.append_mla_cache(
            cache,
            keys,
            torch.arange(count, device=device),
            power_of_two_scales=row.scales == "float32",
            kv_format=name if row.is_packed else None,
        )
        return cache

    def verdict(self, device: str, tokens: int = 1500) -> str:
        torch.manual_seed(0)
        row = latent.CACHE_FORMATS[self.name]
        batch = tokens // 21 + 1  # too many for narrower tiles
        q = torch.randn(batch, 1, self.heads, row.key, device=device).to(self.dtype)
        cache = self._cache(self.name, tokens, device)
        call: dict[str, Any] = {"kv_format": self.name, "return_lse": True}
        if self.is_sparse:
            lists = torch.randint(-tokens // 8, tokens, (2, batch, 1, tokens // 2), device=device)
            call["indices"] = lists[0].int()
            if self.extra:
                call["extra_kv"] = self._cache(self.extra, tokens, device)
                call["extra_indices"] = lists[1].int()
        else:
            call["page_table"] = torch.arange(len(cache), device=device).int().expand(batch, -1)
            call["seqlens"] = torch.linspace(tokens, 0, batch, device=device).int()
        function: Any = sparse_mla if self.is_sparse else mla_decode
        exact_cache = cache if row.is_quantised else cache.double()
        exact = getattr(reference, function.__name__)(q.double(), exact_cache, **call)
        return judge(function(q, cache, **call), exact, self.dtype)


def _format_cases(quick: bool, arch: str) -> list[Format]:
    """Each format with the smallest and the largest tile, but for those that other cases take."""
    tiles = latent.ROW_CLASSES[0], latent.ROW_CLASSES[-1]
    pairs = [("v4", "v4")] + [("v41", "v41")] * (not quick)
    if not quick and ARCHITECTURES[arch].family != "sm90":
        pairs += sparse.OTHER_EXTRA_FORMAT.items()
    found = [Format(name, BF16, n, True, extra) for (name, extra), n in product(pairs, tiles)]
    if quick:
        dense = [Format("256+64", BF16, 32, False)]
        dense += [Format("512+64_e4m3", BF16, heads, False) for heads in (16, 64)]
        return [*found, Format("512+64", FP8, 64, True), *dense]
    for row, dtype, heads in product(latent.CACHE_FORMATS.values(), (BF16, FP8), tiles):
        if dtype == FP8 and row.is_quantised:
            continue
        if row.name != "512+64":
            found.append(Format(row.name, dtype, heads, is_sparse=False))
        if row.name not in ("512+64", "v32") or dtype == FP8:
            found.append(Format(row.name, dtype, heads, is_sparse=True))
    return found


class Merge(NamedTuple):
    part_dtype: torch.dtype
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"merge_states {dtype_name(self.part_dtype)} into {dtype_name(self.dtype)}:"

    def specs(self, arch: str) -> list[Spec]:
        return [Combine(arch, dtype_name(self.part_dtype), dtype_name(self.dtype))]

    def verdict(self, device: str, tokens: int = 1500) -> str:
        torch.manual_seed(0)
        outs = torch.randn(11, tokens, 3, 64, device=device).to(self.part_dtype)
        lses = 3 * torch.randn(11, tokens, 3, device=device)
        out = torch.full_like(outs[0], torch.nan, dtype=self.dtype)
        exact = reference.merge_states(outs.double(), lses.double(), return_lse=True)
        return judge(merge_states(outs, lses, out=out, return_lse=True), exact, self.dtype)


def cases(arch: str, quick: bool) -> list[Latent | Sparse | Format | Merge]:
    dtypes, flags = [BF16] if quick else [BF16, FP16], (False, True)
    merges = [(part, dtype) for dtype in dtypes for part in (dtype, FP32)]
    dense = (Latent(*case) for case in product([*dtypes, FP8], latent.ROW_CLASSES, (64, 1), flags))
    return [
        *(case for case in dense if not (quick and case.invariant and case.page == 1)),
        *(Sparse(*case) for case in product(dtypes, latent.ROW_CLASSES, flags)),
        *_format_cases(quick, arch),
        *(Merge(*case) for case in merges + [(FP32, FP32)] * (not quick)),
    ]
