"""The arguments of one latent attention call, less their addresses, and what is acceptable."""

import math
from numbers import Real
from typing import Any, NamedTuple

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.numbers import check_sink
from cute_core.attention.pages import check_table
from cute_core.attention.variants.arguments import check_limits, check_lse, check_not_empty
from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.runtime import checks
from cute_core.runtime.checks import expect
from cute_core.runtime.tensors import TensorInfo

from ..sizes import DTYPES, FP8, KEY, LATENT, ROTARY, out_dtype


class Tensors(NamedTuple):
    """A call's tensors; None for those it leaves out. `q` and `kv_cache` may be packed."""

    q: Any
    q_rotary: Any
    kv_cache: Any
    kv_rotary: Any
    page_table: Any = None
    seqlens: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    q_descale: Any = None
    kv_descale: Any = None
    sink: Any = None
    out: Any = None
    lse: Any = None
    workspace: Any = None


#: How messages name the second tensor of a pair.
NAMES = tuple({"q_rotary": "q[1]", "kv_rotary": "kv_cache[1]"}.get(n, n) for n in Tensors._fields)
REQUIRED = ("q", "kv_cache")


class Options(NamedTuple):
    causal: bool = False
    scale: float | None = None
    out_scale: float = 1.0
    batch_invariant: bool = False


class Problem(NamedTuple):
    """`tensors` holds `TensorInfo`s."""

    tensors: Tensors
    options: Options
    variant: Bound = PLAIN

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.tensors.q.shape[:-1], LATENT)

    @property
    def batch(self) -> int:
        q, offsets = self.tensors.q, self.tensors.cu_seqlens_q
        return q.shape[0] if offsets is None else offsets.shape[0] - 1


def parts(name: str, x: Any) -> tuple[Any, Any]:
    """A packed tensor and None, or the two of a (latent, rotary) pair."""
    if not isinstance(x, (tuple, list)):
        return x, None
    got = f"{len(x)} items" if len(x) != 2 else "None in it"
    expect(len(x) == 2 and x[1] is not None, name, "be a tensor or a (latent, rotary) pair", got)
    return x[0], x[1]


def check_options(options: Options) -> None:
    checks.check_flag("causal", options.causal)
    checks.check_flag("batch_invariant", options.batch_invariant)
    checks.check_scale(options.scale)
    factor = options.out_scale
    expect(isinstance(factor, Real), "out_scale", "be a number", repr(factor), TypeError)
    expect(abs(factor) <= 1e30, "out_scale", "be finite, within 1e30", factor)


def check_widths(name: str, first: TensorInfo, rotary: TensorInfo | None) -> None:
    wanted = f"be {KEY} wide, or a pair that is {LATENT} and {ROTARY} wide and else of one shape"
    if rotary is None:
        expect(first.shape[-1] == KEY, name, wanted, first.shape)
        return
    fits = first.shape[-1] == LATENT and rotary.shape == (*first.shape[:-1], ROTARY)
    expect(fits, name, wanted, f"{first.shape} and {rotary.shape}")
    got = f"{first.dtype} and {rotary.dtype}"
    expect(first.dtype == rotary.dtype, name, "be a pair of one dtype", got, TypeError)


def _check_cache(problem: Problem) -> None:
    t = problem.tensors
    shape, outer = t.kv_cache.shape, 2 if t.cu_seqlens_k is None else 1
    wanted = (
        "be (pages, page size, width) with page_table, (tokens, width) with cu_seqlens_k, or else "
        "(batch, tokens, width); a head axis of size 1 may precede the width"
    )
    expect(len(shape) > outer and shape[outer:-1] in ((), (1,)), "kv_cache", wanted, shape)
    check_widths("kv_cache", t.kv_cache, t.kv_rotary)
    dtypes = (FP8, "uint8") if t.q.dtype == FP8 else (t.q.dtype,)
    wanted = f"be {' or '.join(dtypes)}, as q is {t.q.dtype}"
    expect(t.kv_cache.dtype in dtypes, "kv_cache", wanted, t.kv_cache.dtype, TypeError)
    if (table := t.page_table) is not None:
        expect(t.cu_seqlens_k is None, "cu_seqlens_k", "be None with page_table", "a tensor")
        expect(t.seqlens is not None, "seqlens", "be given with page_table", None)
        check_table(table, problem.batch)
        expect(shape[1] > 0, "kv_cache", "have a positive page size", shape[1])
    elif t.cu_seqlens_k is None:
        wanted = f"have batch {problem.batch} without page_table"
        expect(shape[0] == problem.batch, "kv_cache", wanted, shape[0])


def check_shapes(problem: Problem) -> None:
    """Reject what has no meaning, on any device."""
    t, ragged = problem.tensors, problem.tensors.cu_seqlens_q is not None
    wanted = "be (batch, tokens, heads, width), or (tokens, heads, width) with cu_seqlens_q"
    got = f"shape {t.q.shape} with{'' if ragged else 'out'} it"
    expect(len(t.q.shape) == (3 if ragged else 4), "q", wanted, got)
    check_widths("q", t.q, t.q_rotary)
    if ragged:
        expect(
            len(t.cu_seqlens_q.shape) == 1, "cu_seqlens_q", "have one axis", t.cu_seqlens_q.shape
        )
    for name, extra in (("cu_seqlens_q", 1), ("cu_seqlens_k", 1), ("seqlens", 0)):
        if (x := getattr(t, name)) is not None:
            checks.check_lengths(name, x, problem.batch, extra)
    _check_cache(problem)
    for name in ("q_descale", "kv_descale"):
        if (x := getattr(t, name)) is not None:
            expect(x.dtype == "float32", name, "be float32", x.dtype, TypeError)
            fits = math.prod(x.shape) == 1 or x.shape in ((problem.batch,), (problem.batch, 1))
            wanted = f"have one element, or shape ({problem.batch},) or ({problem.batch}, 1)"
            expect(fits, name, wanted, x.shape)
    if t.sink is not None:
        check_sink(t.sink, t.q.shape[-2])
    check_not_empty(problem.variant, problem.batch > 0 and 0 not in t.q.shape)
    check_lse(problem.variant, t.lse is not None)
    for name, shape in (("out", problem.out_shape), ("lse", problem.out_shape[:-1])):
        if (x := getattr(t, name)) is not None:
            checks.check_output(name, x, shape)
    if t.out is not None:
        dtype = out_dtype(t.q.dtype)
        expect(t.out.dtype == dtype, "out", f"be {dtype} for this q", t.out.dtype, TypeError)


def check_dtype(dtype: str) -> None:
    expect(dtype in DTYPES, "q", f"be one of {', '.join(DTYPES)}", dtype, TypeError)


def check_kernel_limits(problem: Problem) -> None:
    """Reject what the kernels cannot use in place."""
    t = problem.tensors
    check_dtype(t.q.dtype)
    check_limits(problem.variant)
    for name, x in (*zip(NAMES[:4], t, strict=False), ("out", t.out)):
        if x is not None:
            checks.check_strides(name, x)
    rows, keys = math.prod(t.q.shape[-3:-1]), t.kv_cache.shape[t.cu_seqlens_k is None]
    expect(rows < UNBOUNDED, "q", f"have under {UNBOUNDED} tokens times heads", rows)
    expect(keys < UNBOUNDED, "kv_cache", f"have under {UNBOUNDED} tokens", keys)
    for name in ("seqlens", "cu_seqlens_q", "cu_seqlens_k"):
        if (x := getattr(t, name)) is not None:
            checks.check_contiguous(name, x)
    if t.lse is not None:
        expect(t.lse.dtype == "float32", "lse", "be float32", t.lse.dtype, TypeError)
