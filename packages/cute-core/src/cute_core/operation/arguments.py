"""The kinds of argument that an `Operation` can declare."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

from ..attention.numbers import check_sink
from ..attention.variants.binding import PLAIN
from ..runtime.checks import check_flag, expect
from ..runtime.tensors import TensorInfo

Window: TypeAlias = tuple[int | None, int | None]


class TensorArgument(NamedTuple):
    role: Literal["input", "result", "scratch"] = "input"
    required: bool = False  # bindings that allocate do so for a result or scratch
    dtype: str = ""  # the only one that it may have
    #: Of (its name, it, the call); raises unless it has a meaning.
    check: Callable[[str, TensorInfo, Any], None] | None = None
    aligned_rows: bool = False  # kernels move its last axis in aligned 16-byte vectors
    contiguous: bool = False  # it has one axis, whose stride kernels take to be 1
    differentiable: bool = False
    second_of: str = ""  # users pass it as the second of a pair, for that argument
    label: str = ""  # how errors name it, if not by its name
    wanted_by: str = ""  # the argument that asks for this result
    fill: float | None = None  # what this result must hold before the kernel runs


class Option(NamedTuple):
    kind: str
    default: Any
    #: Of (its name, any value but the default); returns that as plain Python, or raises.
    parse: Callable[[str, Any], Any] = lambda name, value: value


def _check_lengths(name: str, x: TensorInfo, call: Any, extra: int = 0) -> None:
    wanted = "have shape (batch + 1,)" if extra else "have shape (batch,)"
    expect(x.shape == (call.batch + extra,), name, f"{wanted} = {(call.batch + extra,)}", x.shape)


def _check_table(name: str, x: TensorInfo, call: Any) -> None:
    fits = len(x.shape) == 2 and x.shape[0] == call.batch
    expect(fits, name, f"have shape ({call.batch}, pages a request)", x.shape)


def _parse_scale(name: str, value: Any) -> float:
    expect(isinstance(value, (float, Real)), name, "be a number or None", repr(value), TypeError)
    expect(1e-30 <= value <= 1e30, name, "be positive, from 1e-30 to 1e30", value)
    return float(value)


def _parse_factor(name: str, value: Any) -> float:
    expect(isinstance(value, (float, Real)), name, "be a number", repr(value), TypeError)
    expect(abs(value) <= 1e30, name, "be finite, within 1e30", value)
    return float(value)


def _parse_window(name: str, value: Any) -> tuple[int | None, ...]:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    bounds: list[Any] = [bound for bound in value if bound is not None] if is_pair else [None]
    wanted = "be a (left, right) pair of non-negative ints, with None for no bound"
    # Plans are kept by options, and 2.0 equals 2.
    whole = (isinstance(b, (int, Integral)) or (type(b) is float and b % 1 == 0) for b in bounds)
    expect(all(whole), name, wanted, value, TypeError)
    expect(all(bound >= 0 for bound in bounds), name, wanted, value)
    return tuple(None if bound is None else int(bound) for bound in value)


# Declarations are typed `Any`, as in a call the same attributes hold the arguments.
tensor: Callable[..., Any] = TensorArgument
result = partial(tensor, role="result")
scratch = partial(tensor, role="scratch")
sink = partial(tensor, check=lambda _, x, call: check_sink(x, call.q.shape[-2]))


def second_of(name: str) -> Any:
    return tensor(aligned_rows=True, second_of=name, label=f"{name}[1]")


LENGTHS = tensor(dtype="int32", contiguous=True, check=_check_lengths)
#: Where each request starts, then where the last ends.
OFFSETS = tensor(dtype="int32", contiguous=True, check=partial(_check_lengths, extra=1))
PAGE_TABLE = tensor(dtype="int32", check=_check_table)

FLAG: Any = Option("flag", False, check_flag)
#: It only matters to a call that has a backward pass.
AUTOGRAD_FLAG: Any = Option("autograd flag", False, check_flag)
#: Asks for a result. Any true value does.
REQUEST: Any = Option("flag", False, lambda _, value: bool(value))
#: The softmax's; None stands for the operation's default.
SCALE: Any = Option("scale", None, _parse_scale)
FACTOR: Any = Option("factor", 1.0, _parse_factor)
WINDOW: Any = Option("window", None, _parse_window)
#: A `Bound`. It has tensors and numbers of its own, so it is not among an operation's `options`.
VARIANT: Any = Option("variant", PLAIN)
