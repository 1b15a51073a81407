"""The arguments of one attention call, less their addresses, and what makes them acceptable."""

from numbers import Integral
from typing import Any, NamedTuple

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.numbers import check_sink
from cute_core.attention.pages import check_table
from cute_core.attention.variants.arguments import check_limits, check_lse, check_not_empty
from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.runtime import checks
from cute_core.runtime.checks import ALIGN_BYTES, expect
from cute_core.runtime.tensors import E4M3, FP8_DTYPES, element_bytes

from . import descales
from .config import out_dtype

DTYPES = ("bfloat16", "float16", *FP8_DTYPES)
MAX_HEAD_DIM, MAX_FP8_HEAD_DIM = 512, 256

Window = tuple[int | None, int | None]


class Tensors(NamedTuple):
    """A call's own tensors; None for those it leaves out."""

    q: Any
    k: Any
    v: Any
    out: Any = None
    lse: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    seqstart_k: Any = None
    page_table: Any = None
    sink: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    counter: Any = None
    workspace: Any = None


#: The optional tensors that bear on the result.
OPTIONAL = Tensors._fields[5:-2]


class Problem(NamedTuple):
    """`tensors` holds `TensorInfo`s."""

    tensors: Tensors
    causal: bool
    window: Window | None
    scale: float | None
    batch_invariant: bool = False
    variant: Bound = PLAIN
    first_channel: int = 0  # of `v` and `out`, if they are part of wider ones

    @property
    def kv_dtype(self) -> str:
        """A cache of bytes holds the query's type of FP8, or else e4m3."""
        q, k = self.tensors.q.dtype, self.tensors.k.dtype
        return k if k != "uint8" else q if q in FP8_DTYPES else E4M3

    @property
    def slots(self) -> tuple[Any, ...]:
        """All tensors, in the order of their addresses."""
        return *self.tensors[:-2], *self.variant.tensors, *self.tensors[-2:]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.tensors.q.shape[:-1], self.tensors.v.shape[-1])

    @property
    def paired_lse(self) -> bool:
        """Whether the LSE has a last axis of (value, residual); see `cute_core.attention.lse`."""
        return self.tensors.lse is not None and self.tensors.lse.shape == (*self.out_shape[:-1], 2)

    @property
    def batched_lse(self) -> Any:
        """The LSE with a batch axis, if there is one."""
        return self.tensors.lse and self.tensors.lse.with_rank(4 if self.paired_lse else 3)

    @property
    def batch(self) -> int:
        q, offsets = self.tensors.q, self.tensors.cu_seqlens_q
        return q.shape[0] if offsets is None else offsets.shape[0] - 1


def check_options(causal: Any, window: Any, scale: Any, batch_invariant: Any) -> None:
    checks.check_flag("causal", causal)
    checks.check_flag("batch_invariant", batch_invariant)
    if window is not None:
        is_pair = isinstance(window, (tuple, list)) and len(window) == 2
        bounds: list[Any] = [bound for bound in window if bound is not None] if is_pair else [None]
        wanted = "be a (left, right) pair of non-negative ints, with None for no bound"
        expect(all(isinstance(b, Integral) for b in bounds), "window", wanted, window, TypeError)
        expect(all(bound >= 0 for bound in bounds), "window", wanted, window)
    checks.check_scale(scale)


def check_shapes(problem: Problem) -> None:
    """Reject what has no meaning, on any device."""
    t = problem.tensors
    for name, offsets in (("q", "cu_seqlens_q"), ("k", "cu_seqlens_k"), ("v", "cu_seqlens_k")):
        shape, ragged = getattr(t, name).shape, getattr(t, offsets) is not None
        wanted = f"be (batch, tokens, heads, dim), or (tokens, heads, dim) with {offsets}"
        got = f"shape {shape} with{'' if ragged else 'out'} it"
        expect(len(shape) == (3 if ragged else 4), name, wanted, got)
    _check_dtypes(t)
    (heads, dim), key_heads = t.q.shape[-2:], t.k.shape[-2]
    expect(dim > 0, "q", "have a positive head dim", dim)
    expect(t.k.shape[-1] == dim, "k", f"have q's head dim {dim}", t.k.shape[-1])
    wanted = f"have k's shape {t.k.shape[:-1]} before the head dim"
    expect(t.v.shape[:-1] == t.k.shape[:-1], "v", wanted, t.v.shape[:-1])
    wanted = f"have a number of heads that divides q's {heads}"
    expect(key_heads > 0 and heads % key_heads == 0, "k", wanted, key_heads)
    _check_lengths(problem)
    if t.sink is not None:
        check_sink(t.sink, heads)
    for name in descales.NAMES:
        if (x := getattr(t, name)) is not None:
            descales.check_descale(name, x, problem.batch, key_heads)
    check_not_empty(problem.variant, problem.batch > 0 and 0 not in t.q.shape)
    check_lse(problem.variant, t.lse is not None)
    lse_shape = problem.out_shape[:-1] + (2,) * problem.paired_lse
    for name, shape in (("out", problem.out_shape), ("lse", lse_shape)):
        if (x := getattr(t, name)) is not None:
            checks.check_output(name, x, shape)


def _check_dtypes(t: Tensors) -> None:
    dtype = t.q.dtype
    others = ("uint8",) if dtype in FP8_DTYPES else (*FP8_DTYPES, "uint8")
    wanted = f"be {dtype} like q, or {' or '.join(others)}"
    expect(t.k.dtype in (dtype, *others), "k", wanted, t.k.dtype, TypeError)
    expect(t.v.dtype == t.k.dtype, "v", f"be {t.k.dtype} like k", t.v.dtype, TypeError)
    if t.out is not None:
        wanted = f"be {out_dtype(dtype)} for this q"
        expect(t.out.dtype == out_dtype(dtype), "out", wanted, t.out.dtype, TypeError)


def _check_lengths(problem: Problem) -> None:
    t = problem.tensors
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "seqstart_k")
    for name, extra in zip(names, (1, 1, 0, 0, 0), strict=True):
        if (x := getattr(t, name)) is not None:
            checks.check_lengths(name, x, problem.batch, extra)
    if t.page_table is not None:
        check_table(t.page_table, problem.batch)
        expect(t.cu_seqlens_k is None, "cu_seqlens_k", "be None with page_table", "a tensor")
        expect(t.seqused_k is not None, "seqused_k", "be given with page_table", None)
        expect(t.k.shape[1] > 0, "k", "have a positive page size", t.k.shape[1])
    elif t.cu_seqlens_k is None:
        expect(t.k.shape[0] == problem.batch, "k", f"have batch {problem.batch}", t.k.shape[0])


def check_head_dim(name: str, dim: int, q_dtype: str, dtype: str) -> None:
    align = ALIGN_BYTES // element_bytes(dtype)
    most = MAX_FP8_HEAD_DIM if q_dtype in FP8_DTYPES else MAX_HEAD_DIM
    wanted = f"have a head dim that is a multiple of {align} up to {most}"
    expect(0 < dim <= most and dim % align == 0, name, wanted, dim, NotImplementedError)


def check_dtype(name: str, dtype: str) -> None:
    expect(dtype in DTYPES, name, f"be one of {', '.join(DTYPES)}", dtype, TypeError)


def check_kernel_limits(problem: Problem) -> None:
    """Reject what the kernels cannot use in place."""
    t = problem.tensors
    check_dtype("q", t.q.dtype)
    for name in ("q", "k", "v", "out"):
        x = getattr(t, name)
        check_head_dim(name, x.shape[-1], t.q.dtype, x.dtype)
        expect(x.shape[-3] < UNBOUNDED, name, f"have under {UNBOUNDED} tokens", x.shape[-3])
        checks.check_strides(name, x)
    for name in Tensors._fields[5:10]:
        if (x := getattr(t, name)) is not None:
            checks.check_contiguous(name, x)
    for name in descales.NAMES:
        wanted, got = "be None unless k and v are FP8", f"a tensor, with k of {t.k.dtype}"
        fits = getattr(t, name) is None or t.k.element_bytes == 1
        expect(fits, name, wanted, got, NotImplementedError)
    check_limits(problem.variant)
    if t.lse is not None:
        expect(t.lse.dtype == "float32", "lse", "be float32", t.lse.dtype, TypeError)
        adjacent = not problem.paired_lse or t.lse.strides[-1] == 1 or 0 in t.lse.shape
        expect(adjacent, "lse", "have a last stride of 1 if it holds pairs", t.lse.strides)
    if t.counter is not None:
        got = f"{t.counter.dtype} of shape {t.counter.shape}"
        expect(t.counter[::2] == ((1,), "int32"), "counter", "be int32 of shape (1,)", got)
