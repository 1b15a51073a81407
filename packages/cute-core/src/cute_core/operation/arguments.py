"""The kinds of argument that an `Operation` can declare."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

from ..attention.numbers import check_sink
from ..attention.pages import check_table
from ..attention.variants.binding import PLAIN
from ..runtime.checks import check_flag, check_lengths, expect
from ..runtime.tensors import TensorInfo

Window: TypeAlias = tuple[int | None, int | None]


class TensorArgument(NamedTuple):
    role: Literal["input", "result", "scratch"] = "input"
    required: bool = False  # bindings that allocate do so for a result or scratch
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
    #: Of (its name, a user's value); returns the value as plain Python, or raises.
    parse: Callable[[str, Any], Any]
    for_autograd: bool = False  # it only matters to a call that has a backward pass


def tensor(**traits: Any) -> Any:
    return TensorArgument(**traits)


def result(**traits: Any) -> Any:
    return TensorArgument(role="result", **traits)


def scratch(**traits: Any) -> Any:
    return TensorArgument(role="scratch", **traits)


def second_of(name: str) -> Any:
    return tensor(aligned_rows=True, second_of=name, label=f"{name}[1]")


def offsets() -> Any:
    """Where each request starts, then where the last ends."""
    return tensor(
        contiguous=True, check=lambda name, x, call: check_lengths(name, x, call.batch, 1)
    )


def lengths() -> Any:
    return tensor(
        contiguous=True, check=lambda name, x, call: check_lengths(name, x, call.batch, 0)
    )


def page_table() -> Any:
    return tensor(check=lambda _, x, call: check_table(x, call.batch))


def sink(**traits: Any) -> Any:
    return tensor(check=lambda _, x, call: check_sink(x, call.q.shape[-2]), **traits)


def flag(for_autograd: bool = False) -> Any:
    def parse(name: str, value: Any) -> bool:
        if type(value) is not bool:
            check_flag(name, value)
        return bool(value)

    return Option("flag", False, parse, for_autograd)


def request() -> Any:
    """Asks for a result. Any true value does."""
    return Option("flag", False, lambda _, value: bool(value))


def scale() -> Any:
    """The softmax's; None stands for the operation's default."""

    def parse(name: str, value: Any) -> float | None:
        if value is None:
            return None
        expect(
            isinstance(value, (float, Real)), name, "be a number or None", repr(value), TypeError
        )
        expect(1e-30 <= value <= 1e30, name, "be positive, from 1e-30 to 1e30", value)
        return float(value)

    return Option("scale", None, parse)


def factor() -> Any:
    def parse(name: str, value: Any) -> float:
        expect(isinstance(value, (float, Real)), name, "be a number", repr(value), TypeError)
        expect(abs(value) <= 1e30, name, "be finite, within 1e30", value)
        return float(value)

    return Option("factor", 1.0, parse)


def window() -> Any:
    def parse(name: str, value: Any) -> Window | None:
        if value is None:
            return None
        is_pair = isinstance(value, (tuple, list)) and len(value) == 2
        bounds: list[Any] = [bound for bound in value if bound is not None] if is_pair else [None]
        wanted = "be a (left, right) pair of non-negative ints, with None for no bound"
        expect(all(isinstance(b, (int, Integral)) for b in bounds), name, wanted, value, TypeError)
        expect(all(bound >= 0 for bound in bounds), name, wanted, value)
        left, right = (None if bound is None else int(bound) for bound in value)
        return left, right

    return Option("window", None, parse)


def variant() -> Any:
    """A `Bound`. It has tensors and numbers of its own, so it travels apart from the options."""
    return Option("variant", PLAIN, lambda _, value: value)
