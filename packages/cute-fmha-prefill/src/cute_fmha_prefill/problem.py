"""The arguments of one attention call, less their addresses, and what makes them acceptable."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

from cute_core.mask import UNBOUNDED
from cute_core.tensors import TensorInfo

DTYPES = ("bfloat16", "float16")
MAX_HEAD_DIM = 256
ALIGN_BYTES = 16
_ALIGN = ALIGN_BYTES // 2  # elements
_MAX_STRIDE = 1 << 39  # elements; TMA takes 40 bits of bytes

Window = tuple[int | None, int | None]


class Tensors(NamedTuple):
    """A call's tensors in the order of their launch slots; None for those it leaves out."""

    q: Any
    k: Any
    v: Any
    out: Any = None
    lse: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    counter: Any = None


class Problem(NamedTuple):
    """`tensors` holds `TensorInfo`s."""

    tensors: Tensors
    causal: bool
    window: Window | None
    scale: float | None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.tensors.q.shape[:-1], self.tensors.v.shape[-1])

    @property
    def batch(self) -> int:
        q, offsets = self.tensors.q, self.tensors.cu_seqlens_q
        return q.shape[0] if offsets is None else offsets.shape[0] - 1


def _expect(
    condition: bool, name: str, wanted: object, got: object, error: Any = ValueError
) -> None:
    if not condition:
        raise error(f"{name} must {wanted}, got {got}")


def _is_flag(value: Any) -> bool:
    return isinstance(value, Integral) or type(value).__name__ in ("bool", "bool_")  # NumPy's


def check_options(causal: Any, window: Any, scale: Any) -> None:
    _expect(_is_flag(causal), "causal", "be a bool", repr(causal), TypeError)
    if window is not None:
        is_pair = isinstance(window, (tuple, list)) and len(window) == 2
        bounds: list[Any] = [bound for bound in window if bound is not None] if is_pair else [None]
        wanted = "be a (left, right) pair of non-negative ints, with None for no bound"
        _expect(all(isinstance(b, Integral) for b in bounds), "window", wanted, window, TypeError)
        _expect(all(bound >= 0 for bound in bounds), "window", wanted, window)
    if scale is not None:
        _expect(isinstance(scale, Real), "scale", "be a number or None", repr(scale), TypeError)
        _expect(1e-30 <= scale <= 1e30, "scale", "be positive, from 1e-30 to 1e30", scale)


def check_shapes(problem: Problem) -> None:
    """Reject what has no meaning, on any device."""
    t = problem.tensors
    for name, offsets in (("q", "cu_seqlens_q"), ("k", "cu_seqlens_k"), ("v", "cu_seqlens_k")):
        shape, ragged = getattr(t, name).shape, getattr(t, offsets) is not None
        wanted = f"be (batch, tokens, heads, dim), or (tokens, heads, dim) with {offsets}"
        got = f"shape {shape} with{'' if ragged else 'out'} it"
        _expect(len(shape) == (3 if ragged else 4), name, wanted, got)
    for name in ("k", "v", "out"):
        if (x := getattr(t, name)) is not None:
            _expect(x.dtype == t.q.dtype, name, f"be {t.q.dtype} like q", x.dtype, TypeError)
    (heads, dim), key_heads = t.q.shape[-2:], t.k.shape[-2]
    _expect(dim > 0, "q", "have a positive head dim", dim)
    _expect(t.k.shape[-1] == dim, "k", f"have q's head dim {dim}", t.k.shape[-1])
    wanted = f"have k's shape {t.k.shape[:-1]} before the head dim"
    _expect(t.v.shape[:-1] == t.k.shape[:-1], "v", wanted, t.v.shape[:-1])
    wanted = f"have a number of heads that divides q's {heads}"
    _expect(key_heads > 0 and heads % key_heads == 0, "k", wanted, key_heads)
    _check_lengths(problem)
    for name, shape in (("out", problem.out_shape), ("lse", problem.out_shape[:-1])):
        if (x := getattr(t, name)) is not None:
            _expect(x.shape == shape, name, f"have shape {shape}", x.shape)
            _expect(not _overlaps_itself(x), name, "not overlap itself", f"strides {x.strides}")


def _check_lengths(problem: Problem) -> None:
    t = problem.tensors
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
    for name, extra in zip(names, (1, 1, 0, 0), strict=True):
        if (x := getattr(t, name)) is not None:
            _expect(x.dtype == "int32", name, "be int32", x.dtype, TypeError)
            wanted = "have shape (batch + 1,)" if extra else "have shape (batch,)"
            _expect(len(x.shape) == 1 and x.shape[0] >= extra, name, wanted, x.shape)
            shape = (problem.batch + extra,)
            _expect(x.shape == shape, name, f"{wanted} = {shape}", x.shape)
    if t.cu_seqlens_k is None:
        _expect(t.k.shape[0] == problem.batch, "k", f"have batch {problem.batch}", t.k.shape[0])


def _overlaps_itself(x: TensorInfo) -> bool:
    reach = 0
    for stride, size in sorted(
        (abs(s), n) for n, s in zip(x.shape, x.strides, strict=True) if n > 1
    ):
        if stride <= reach:
            return 0 not in x.shape
        reach += stride * (size - 1)
    return False


def check_head_dim(name: str, dim: int) -> None:
    wanted = f"have a head dim that is a multiple of {_ALIGN} up to {MAX_HEAD_DIM}"
    _expect(0 < dim <= MAX_HEAD_DIM and dim % _ALIGN == 0, name, wanted, dim, NotImplementedError)


def check_dtype(name: str, dtype: str) -> None:
    _expect(dtype in DTYPES, name, f"be {' or '.join(DTYPES)}", dtype, TypeError)


def check_kernel_limits(problem: Problem) -> None:
    """Reject what the kernels cannot use in place."""
    t = problem.tensors
    check_dtype("q", t.q.dtype)
    for name in ("q", "k", "v", "out"):
        x = getattr(t, name)
        check_head_dim(name, x.shape[-1])
        _expect(x.shape[-3] < UNBOUNDED, name, f"have under {UNBOUNDED} tokens", x.shape[-3])
        outer = [stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1]
        usable = x.strides[-1] == 1 and all(0 <= s < _MAX_STRIDE and s % _ALIGN == 0 for s in outer)
        wanted = f"have a last stride of 1 and others that are non-negative multiples of {_ALIGN}"
        _expect(usable or 0 in x.shape, name, wanted, x.strides)
    for name in Tensors._fields[5:]:
        if (x := getattr(t, name)) is not None and math.prod(x.shape) > 1:
            _expect(x.strides == (1,), name, "be contiguous", f"strides {x.strides}")
    if t.lse is not None:
        _expect(t.lse.dtype == "float32", "lse", "be float32", t.lse.dtype, TypeError)
    if t.counter is not None:
        got = f"{t.counter.dtype} of shape {t.counter.shape}"
        _expect(t.counter[::2] == ((1,), "int32"), "counter", "be int32 of shape (1,)", got)


def check_addresses(addresses: tuple[int, ...]) -> None:
    if addresses[3] and addresses[3] in addresses[1:3]:
        raise ValueError("out must not overlap k or v, got the same address")
    if (addresses[0] | addresses[1] | addresses[2] | addresses[3]) % ALIGN_BYTES:
        for name, address in zip(Tensors._fields[:4], addresses, strict=False):
            wanted = f"start at a multiple of {ALIGN_BYTES} bytes"
            _expect(address % ALIGN_BYTES == 0, name, wanted, f"address {address:#x}")
