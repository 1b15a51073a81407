"""The arguments of one sparse call, less their addresses, and what is acceptable."""

import math
from typing import Any, NamedTuple

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.numbers import check_sink
from cute_core.attention.pages import check_table
from cute_core.runtime import checks
from cute_core.runtime.checks import expect

from ..dense.operation import Options, check_widths
from ..sizes import FP8, KEY, LATENT, RECORD

DTYPES = ("bfloat16", "float16")
_MOST_INDICES = 1 << 28  # so that a `StaticSplit` counts in 32 bits


class Tensors(NamedTuple):
    """A call's tensors; None for those it leaves out."""

    q: Any
    q_rotary: Any
    kv: Any
    kv_rotary: Any
    indices: Any
    topk_length: Any = None
    page_table: Any = None
    seqlens: Any = None
    cu_seqlens_q: Any = None
    sink: Any = None
    max_score: Any = None
    out: Any = None
    lse: Any = None
    workspace: Any = None


NAMES = tuple({"q_rotary": "q[1]", "kv_rotary": "kv[1]"}.get(n, n) for n in Tensors._fields)
REQUIRED = ("q", "kv", "indices")


class Problem(NamedTuple):
    """`tensors` holds `TensorInfo`s."""

    tensors: Tensors
    options: Options

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.tensors.q.shape[:-1], LATENT)

    @property
    def batch(self) -> int:
        q, offsets = self.tensors.q, self.tensors.cu_seqlens_q
        return q.shape[0] if offsets is None else offsets.shape[0] - 1

    @property
    def packed(self) -> bool:
        return self.tensors.kv_rotary is None and self.tensors.kv.shape[-1] == RECORD


def _check_cache(problem: Problem) -> None:
    t, shape = problem.tensors, problem.tensors.kv.shape
    wanted = "be (slots, width) or (pages, page size, width), or have one head before the width"
    expect(len(shape) > 1 and shape[2:-1] in ((), (1,)), "kv", wanted, shape)
    if problem.packed:
        wanted = f"be uint8 or {FP8}, as it is {RECORD} wide"
        expect(t.kv.dtype in ("uint8", FP8), "kv", wanted, t.kv.dtype, TypeError)
        return
    wanted = f"be {KEY} wide, {RECORD} bytes wide, or a (latent, rotary) pair"
    expect(t.kv_rotary is not None or shape[-1] == KEY, "kv", wanted, shape)
    check_widths("kv", t.kv, t.kv_rotary)
    wanted = f"be {t.q.dtype} as q is, or hold {RECORD}-byte records"
    expect(t.kv.dtype == t.q.dtype, "kv", wanted, t.kv.dtype, TypeError)


def _check_indices(t: Tensors) -> None:
    tokens, shape = t.q.shape[:-2], t.indices.shape
    expect(t.indices.dtype == "int32", "indices", "be int32", t.indices.dtype, TypeError)
    wanted = f"have shape ({', '.join(map(str, tokens))}, k) for this q"
    expect(shape[:-1] == tokens, "indices", wanted, shape)
    if (x := t.topk_length) is not None:
        expect(x.dtype == "int32", "topk_length", "be int32", x.dtype, TypeError)
        shapes = dict.fromkeys((tokens, tokens[:1]))
        wanted = f"have shape {' or '.join(map(str, shapes))}"
        expect(x.shape in shapes, "topk_length", wanted, x.shape)


def _check_requests(problem: Problem) -> None:
    t, ragged = problem.tensors, len(problem.tensors.q.shape) == 3
    if (offsets := t.cu_seqlens_q) is not None:
        expect(ragged, "cu_seqlens_q", "be None unless q is (tokens, heads, width)", "a tensor")
        expect(len(offsets.shape) == 1, "cu_seqlens_q", "have one axis", offsets.shape)
        checks.check_lengths("cu_seqlens_q", offsets, problem.batch, 1)
    if t.page_table is None:
        why = "without page_table, as indices are then slots and not positions"
        expect(t.seqlens is None, "seqlens", f"be None {why}", "a tensor")
        expect(not problem.options.causal, "causal", f"be False {why}", True)
        return
    wanted = "be given with page_table if q is (tokens, heads, width)"
    expect(offsets is not None or not ragged, "cu_seqlens_q", wanted, None)
    expect(t.seqlens is not None, "seqlens", "be given with page_table", None)
    checks.check_lengths("seqlens", t.seqlens, problem.batch, 0)
    check_table(t.page_table, problem.batch)


def check_shapes(problem: Problem) -> None:
    """Reject what has no meaning, on any device."""
    t, rows = problem.tensors, problem.out_shape[:-1]
    wanted = "be (batch, tokens, heads, width) or (tokens, heads, width)"
    expect(len(t.q.shape) in (3, 4), "q", wanted, f"shape {t.q.shape}")
    check_widths("q", t.q, t.q_rotary)
    expect(t.q.element_bytes > 1, "q", f"be {' or '.join(DTYPES)}", t.q.dtype, TypeError)
    _check_cache(problem)
    _check_indices(t)
    _check_requests(problem)
    if t.sink is not None:
        check_sink(t.sink, t.q.shape[-2])
    for name, shape in (("out", problem.out_shape), ("lse", rows), ("max_score", rows)):
        if (x := getattr(t, name)) is not None:
            checks.check_output(name, x, shape)
    if t.out is not None:
        expect(t.out.dtype == t.q.dtype, "out", f"be {t.q.dtype} as q is", t.out.dtype, TypeError)


def check_dtype(dtype: str) -> None:
    expect(dtype in DTYPES, "q", f"be {' or '.join(DTYPES)}", dtype, TypeError)


def check_kernel_limits(problem: Problem) -> None:
    """Reject what the kernels cannot use in place."""
    t = problem.tensors
    check_dtype(t.q.dtype)
    for name, x in (*zip(NAMES[:4], t, strict=False), ("out", t.out)):
        if x is not None:
            checks.check_strides(name, x)
    rows, slots, k = math.prod(t.q.shape[:-1]), math.prod(t.kv.shape[:-1]), t.indices.shape[-1]
    expect(rows < UNBOUNDED, "q", f"have under {UNBOUNDED} tokens times heads", rows)
    expect(slots < 1 << 31, "kv", f"have under {1 << 31} slots", slots)
    expect(k < _MOST_INDICES, "indices", f"have under {_MOST_INDICES} for each token", k)
    for name in ("seqlens", "cu_seqlens_q"):
        if (x := getattr(t, name)) is not None:
            checks.check_contiguous(name, x)
    for name in ("lse", "max_score"):
        if (x := getattr(t, name)) is not None:
            expect(x.dtype == "float32", name, "be float32", x.dtype, TypeError)
