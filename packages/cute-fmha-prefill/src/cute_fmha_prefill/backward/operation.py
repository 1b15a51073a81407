"""The arguments of one backward call, less their addresses, and what makes them acceptable."""

import math
from typing import Any, NamedTuple

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.attention.variants.program import parse
from cute_core.runtime import checks
from cute_core.runtime.checks import expect

from ..forward import operation as forward
from ..forward.operation import Window

DTYPES = ("bfloat16", "float16")


class Tensors(NamedTuple):
    """A call's own tensors; None for those it leaves out."""

    q: Any
    k: Any
    v: Any
    out: Any
    grad_out: Any
    grad_q: Any
    grad_k: Any
    grad_v: Any
    lse: Any = None
    grad_lse: Any = None
    sink: Any = None
    grad_sink: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    seqstart_k: Any = None


#: Those that have a row of channels for each token and head.
REQUIRED = Tensors._fields[:8]


class Problem(NamedTuple):
    """`tensors` holds `TensorInfo`s."""

    tensors: Tensors
    causal: bool
    window: Window | None
    scale: float | None
    deterministic: bool = False
    variant: Bound = PLAIN

    @property
    def forward(self) -> forward.Problem:
        shared = {n: x for n, x in self.tensors._asdict().items() if not n.startswith("grad_")}
        options = self.causal, self.window, self.scale
        return forward.Problem(forward.Tensors(**shared), *options, variant=self.variant)


def check_dtype(name: str, dtype: str) -> None:
    wanted = f"be {' or '.join(DTYPES)} for a backward pass"
    expect(dtype in DTYPES, name, wanted, dtype, NotImplementedError)


def check_variant(program: str) -> None:
    for hook in sorted(parse(program).results.keys() & {"statistics", "output"}):
        wanted = "have only score, weight and mask hooks for a backward pass"
        raise NotImplementedError(f"variant must {wanted}, got the {hook} hook")


def check(problem: Problem) -> None:
    t = problem.tensors
    forward.check_shapes(problem.forward)
    forward.check_kernel_limits(problem.forward)
    for name in "qk":
        check_dtype(name, (x := getattr(t, name)).dtype)
        tokens = math.prod(x.shape[:-2])
        expect(tokens < UNBOUNDED, name, f"have under {UNBOUNDED} tokens in all", tokens)
    check_variant(problem.variant.program)
    has_lse = t.lse is not None or parse(problem.variant.program).replaces_softmax
    expect(has_lse, "lse", "be the forward pass's", None, TypeError)
    if problem.forward.paired_lse:  # a residual has no gradient
        t = t._replace(lse=t.lse._replace(shape=t.lse.shape[:-1]))
    for name in ("out", "q", "k", "v", "lse", "sink"):
        if (gradient := getattr(t, f"grad_{name}")) is not None:
            _check_gradient(name, getattr(t, name), gradient)


def _check_gradient(of: str, like: Any, x: Any) -> None:
    name = f"grad_{of}"
    expect(like is not None, name, f"be None without {of}", "a tensor")
    dtype = "float32" if of == "sink" else like.dtype
    expect(x.dtype == dtype, name, f"be {dtype}", x.dtype, TypeError)
    expect(x.shape == like.shape, name, f"have {of}'s shape {like.shape}", x.shape)
    if of not in ("out", "lse"):
        checks.check_output(name, x, like.shape)
    if of in REQUIRED:
        checks.check_strides(name, x)
    elif of == "sink":
        checks.check_contiguous(name, x)
