"""The cases of `cute-attention selftest` for `attention`. They have work for every SM."""

from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cute_core import SoftCap, Variant
from cute_core.attention.variants.binding import programs_of
from cute_core.runtime.spec import Spec
from cute_fmha_prefill.decode import decode_specs
from cute_fmha_prefill.forward import (
    HEAD_DIMS,
    WIDEST,
    invariant_specs,
    kernel_spec,
    split_kv_specs,
)

from .. import reference
from .._ops.attention import attention
from .._runtime.describe import dtype_name
from ..reference._attention import result_dtype
from .selftest_judge import BF16, FP8, FP16, judge

_USUAL_DIMS = [*zip(HEAD_DIMS, HEAD_DIMS, strict=True), (192, 128)]
_PAGES = 64, 1  # for TMA, and for threads that gather


def _dtype_names(case: "Prefill | Paged | Step") -> tuple[str, str]:
    return dtype_name(case.dtype), dtype_name(case.cache or case.dtype)


def _shape(case: "Prefill | Paged | Step") -> str:
    return f"{' over '.join(dict.fromkeys(_dtype_names(case)))} {case.dims[0]}/{case.dims[1]}"


def _variant(case: "Prefill | Paged | Step") -> str:
    return f", {type(case.variant).__name__}" if case.variant else ""


def _program(case: "Prefill | Paged | Step") -> str:
    return programs_of(case.variant)[0]


class Prefill(NamedTuple):
    dtype: torch.dtype
    dims: tuple[int, int]
    ragged: bool
    masked: bool
    cache: torch.dtype | None = None  # if it is not the query's
    large_tile_m: bool = True  # it has so many heads that the large one is chosen, if any
    page: int = 0
    short: bool = False
    variant: Variant | None = None
    brief: bool = False  # many heads of so few tokens that large tiles would be partly idle
    group: int = 5  # query heads for each KV head
    has_lse: bool = True

    def __str__(self) -> str:
        layout, mask = "ragged" if self.ragged else "dense", "masked" if self.masked else "full"
        details = f", pages of {self.page}" * bool(self.page)
        details += "" if self.large_tile_m else ", few tokens" if self.brief else ", few heads"
        details += ", short" * self.short + ", no LSE" * (not self.has_lse) + _variant(self)
        return f"attention {_shape(self)} {layout} {mask}{details}:"

    def specs(self, arch: str) -> list[Spec]:
        name, cache = _dtype_names(self)
        choices = {"ragged": self.ragged, "masked": self.masked, "large_tile_m": self.large_tile_m}
        choices |= {"paged": self.page > 0, "gathers": self.page == 1, "short": self.short}
        choices["has_lse"] = self.has_lse
        program = _program(self)
        return [kernel_spec(arch, name, *self.dims, kv_dtype=cache, variant=program, **choices)]

    def verdict(self, device: str, tokens: int = 1500) -> str:
        torch.manual_seed(0)
        tokens = tokens // 4 if self.short or self.brief else tokens
        key_heads = 6 if self.large_tile_m else 40 if self.brief else 1
        q = torch.randn(2, tokens, self.group * key_heads, self.dims[0], device=device)
        k, v = (torch.randn(2, tokens, key_heads, dim, device=device) for dim in self.dims)
        k *= torch.linspace(4, 0.5, tokens, device=device)[:, None, None]  # so that rows rescale
        k[1, -7:] = v[1, -7:] = torch.nan
        if self.page:
            padding = 0, 0, 0, 0, 0, -tokens % self.page
            k, v = (_paged(pad(x, padding, value=torch.nan), self.page) for x in (k, v))
        q, k, v = q.to(self.dtype), k.to(self.cache or self.dtype), v.to(self.cache or self.dtype)
        lengths = torch.tensor([tokens, tokens - 7, 0, tokens, 2 * tokens - 5], device=device).int()
        options: dict[str, Any] = {"seqused_k": lengths[:2], "return_lse": True}
        options |= {"causal": True, "window": (tokens // 2, None)} if self.masked else {}
        options |= {"page_table": _page_table(k, 2)} if self.page else {}
        options["variant"] = self.variant
        if self.ragged:
            q, options["cu_seqlens_q"] = q.flatten(0, 1), lengths[2:]
        out = q.new_full((*q.shape[:-1], self.dims[1]), torch.nan, dtype=result_dtype(q.dtype))
        exact = reference.attention(q.double(), k.double(), v.double(), **options)
        options["return_lse"] = self.has_lse
        return judge(attention(q, k, v, out=out, **options), exact, self.dtype)


def _paged(x: Tensor, page: int) -> Tensor:
    """(batch, keys, ...) as pages in reverse order, which is that of `_page_table`."""
    return x.reshape(-1, page, *x.shape[2:]).flip(0)


def _page_table(pages: Tensor, batch: int) -> Tensor:
    return torch.arange(len(pages), device=pages.device).int().flip(0).view(batch, -1)


def _paged_verdict(
    case: "Paged | Step", q: Tensor, queries: list[int], keys: list[int], **options: Any
) -> str:
    lengths = torch.tensor(keys, device=q.device).int()
    size = -(-max(keys) // case.page) * case.page
    k, v = (torch.randn(len(keys), size, 4, dim, device=q.device) for dim in case.dims)
    k *= torch.linspace(4, 0.5, size, device=q.device)[:, None, None]
    unused = (torch.arange(size, device=q.device) >= lengths[:, None])[..., None, None]
    k, v = (_paged(x.masked_fill(unused, torch.nan), case.page) for x in (k, v))
    q, k, v = q.to(case.dtype), k.to(case.cache or case.dtype), v.to(case.cache or case.dtype)
    options |= {"page_table": _page_table(k, len(keys)), "seqused_k": lengths}
    options["cu_seqlens_q"] = lengths.new_tensor([0, *accumulate(queries)])
    options |= {"causal": True, "return_lse": True, "variant": case.variant}
    exact = reference.attention(q.double(), k.double(), v.double(), **options)
    return judge(attention(q, k, v, **options), exact, case.dtype)


class Step(NamedTuple):
    """For the decode kernel: speculative tokens, and lengths that it must split unevenly."""

    dtype: torch.dtype
    dims: tuple[int, int]
    rows: int
    cache: torch.dtype | None = None
    page: int = 16
    variant: Variant | None = None

    def __str__(self) -> str:
        return f"attention {_shape(self)}, a decode step of {self.rows} rows{_variant(self)}:"

    def specs(self, arch: str) -> list[Spec]:
        name, cache = _dtype_names(self)
        specs = decode_specs(arch, name, *self.dims, kv_dtype=cache, variant=_program(self))
        return [spec for spec in specs if spec.config.tile_m == self.rows]

    def verdict(self, device: str, tokens: int = 4000) -> str:
        torch.manual_seed(0)
        keys = [tokens, 2 * tokens - 9, 3]
        if self.rows > 8:  # few requests would take several row tiles of a smaller kernel
            keys = [tokens // 4, tokens // 2 - 9, 3] * 7
        q = torch.randn(len(keys) * 2, 4 * self.rows // 2, self.dims[0], device=device)
        return _paged_verdict(self, q, [2] * len(keys), keys)


class Paged(NamedTuple):
    """A prefill chunk and some decode steps."""

    dtype: torch.dtype
    dims: tuple[int, int]
    page: int
    cache: torch.dtype | None = None
    variant: Variant | None = None
    invariant: bool = False
    long_chunk: bool = False  # then the decode kernel runs beside the prefill kernel

    def __str__(self) -> str:
        details = _variant(self)
        details += ", batch-invariant" * self.invariant + ", a long chunk" * self.long_chunk
        return f"attention {_shape(self)}, mixed, pages of {self.page}{details}:"

    def specs(self, arch: str) -> list[Spec]:
        (name, cache), program = _dtype_names(self), _program(self)
        choices: Any = {"gathers": self.page == 1, "kv_dtype": cache, "variant": program}
        specs = invariant_specs if self.invariant else split_kv_specs
        return [*specs(arch, name, *self.dims, **choices)]

    def verdict(self, device: str, tokens: int = 2000) -> str:
        torch.manual_seed(0)
        chunk, steps = min(tokens - 1, 71), [4 * tokens - 9, 3]
        if self.long_chunk:  # beside a long step, the chunk's keys would be split instead
            chunk, steps = tokens - 2, [tokens + 9, 3] * 4
        q = torch.randn(chunk + len(steps), 20, self.dims[0], device=device)
        options = {"batch_invariant": self.invariant}
        return _paged_verdict(self, q, [chunk] + [1] * len(steps), [tokens, *steps], **options)


class LongRow(NamedTuple):
    """One accumulator that truncates would lose 0.7% here, as all the values have one sign."""

    dtype: torch.dtype

    def __str__(self) -> str:
        return f"attention {dtype_name(self.dtype)}, a long row that is not split:"

    def specs(self, arch: str) -> list[Spec]:
        shape = arch, dtype_name(self.dtype), 128, 128
        return [
            kernel_spec(*shape, ragged=False, masked=False, large_tile_m=x) for x in (False, True)
        ]

    def verdict(self, device: str, tokens: int = 1 << 20) -> str:
        """The queries are repeated until their tiles fill the GPU, so that no keys are split."""
        torch.manual_seed(0)
        q, k, v = (torch.rand(1, n, 1, 128, device=device) for n in (520, tokens, tokens))
        q, k, v = (x.to(self.dtype) for x in (q - 0.5, k - 0.5, v + 1))
        exact = reference.attention(q.double(), k.double(), v.double(), return_lse=True)
        out, lse = attention(torch.cat([q] * 80, dim=1), k, v, return_lse=True)
        return judge((out[:, :520], lse[:, :520]), exact, self.dtype)


def _gets_a_variant(case: Prefill | Step | Paged) -> bool:
    """The kernels of one model over ordinary pages, which a first call loads together."""
    return (case.dtype, case.cache, case.dims) == (BF16, BF16, (128, 128)) and case.page > 1


def cases(arch: str, quick: bool) -> list[Prefill | Step | Paged | LongRow]:
    """FP8 has too many kernels for all, so it gets the usual head dims and the widest."""
    dtypes, e5m2 = [BF16] if quick else [BF16, FP16], torch.float8_e5m2
    all_dims = [*(_USUAL_DIMS if quick else product(HEAD_DIMS, HEAD_DIMS)), (WIDEST, WIDEST)]
    fp8 = [(FP8, FP8), (BF16, FP8), (e5m2, e5m2) if arch != "sm_90a" else (FP16, e5m2)]
    kinds = list(product(zip(dtypes, dtypes, strict=True), all_dims))
    kinds += product(fp8, [(128, 128)] if quick else _USUAL_DIMS)
    kinds += [((FP8, FP8), (WIDEST, WIDEST))]
    flags = False, True
    found: list[Prefill | Step | Paged] = []
    for (q, kv), dims in kinds:
        prompts = [Prefill(q, dims, *choices, cache=kv) for choices in product(flags, flags)]
        prompts += [Prefill(q, dims, True, True, cache=kv, page=page) for page in _PAGES]
        few_heads = [case._replace(large_tile_m=False) for case in prompts]
        if arch != "sm_90a" and max(dims) <= 128:  # few heads would split their keys
            few_heads = [case._replace(brief=True, group=3) for case in few_heads]
        elif arch != "sm_90a" and dims[0] == 192:  # its large tile needs still more heads
            prompts = [case._replace(group=14) for case in prompts]
        steps = [Step(q, dims, rows, cache=kv) for rows in (8, 16, 24, 32)]
        found += prompts
        for others in (few_heads, [case._replace(has_lse=False) for case in prompts]):
            pairs = zip(others, prompts, strict=True)
            found += (x for x, y in pairs if x.specs(arch) != y.specs(arch))
        for case in (x._replace(large_tile_m=False) for x in prompts):
            if (short := case._replace(short=True)).specs(arch) != case.specs(arch):
                found += [short]
        found += (case for case in steps if case.specs(arch))
        invariance = flags[:1] if quick and dims != (128, 128) else flags
        for page, invariant in product(_PAGES, invariance):
            found += [Paged(q, dims, page, cache=kv, invariant=invariant)]
    return [
        *found,
        Paged(BF16, (128, 128), 64, long_chunk=True),
        *(case._replace(variant=SoftCap(5)) for case in found if _gets_a_variant(case)),
        *map(LongRow, (*dtypes, FP8)),
    ]
