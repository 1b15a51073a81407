"""What a hook computes with: values that write each operation on a tape."""

import operator
from collections.abc import Callable
from enum import Enum
from numbers import Integral, Real
from typing import Any, NoReturn

BOOL, INT, LONG, FLOAT = "bool", "int", "long", "float"
#: The dtypes that a hook can index, and what their elements become.
ELEMENTS = {"bool": BOOL, "int64": LONG} | dict.fromkeys(("uint8", "int8", "int16", "int32"), INT)
ELEMENTS |= dict.fromkeys(("float16", "bfloat16", "float32", "float64"), FLOAT)
_WIDTHS = {BOOL: 0, INT: 1, LONG: 2, FLOAT: 3}
#: To these, a literal such as 0x9E3779B1 is a number. To the others it is 32 bits, as in a hash.
_BY_MAGNITUDE = ("lt", "le", "minimum", "maximum", "floordiv")
#: These are much cheaper if the compiler knows their second operand.
_BY_A_CONSTANT = ("floordiv", "shl", "shr")
#: What `.to(dtype)` gives. Floats are computed in float32, whatever they are called.
_CASTS = {"bool": BOOL, "int32": INT, "int64": LONG}
_CASTS |= {name: kind for name, kind in ELEMENTS.items() if kind == FLOAT}
#: PyTorch's other names for methods of `Traced`.
SYNONYMS = {"max": "maximum", "min": "minimum", "clip": "clamp", "absolute": "abs"}
SYNONYMS |= {"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"}
SYNONYMS |= {"negative": "neg", "__rdiv__": "__rtruediv__", "__div__": "div"}
SYNONYMS |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le"}
SYNONYMS |= {"not_equal": "ne"}
_LARGEST_POWER = 16  # that is multiplied out, and so takes a negative base


class TraceError(NotImplementedError):
    """A variant's hook does something that no kernel can."""


def is_tensor(value: Any) -> bool:
    return (
        not isinstance(value, (int, float, dict, Enum))  # `torch.compile` has no hasattr for these
        and hasattr(value, "__dlpack__")
        and hasattr(value, "shape")
    )


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).split(".")[-1]


def kind_of(number: Any) -> str | None:
    if type(number) is float:  # the abstract classes are slow to ask
        return FLOAT
    if isinstance(number, bool) or type(number).__name__ in ("bool", "bool_"):  # NumPy's
        return BOOL
    if isinstance(number, (int, Integral)):
        return INT
    return FLOAT if isinstance(number, (float, Real)) else None


def _exceeds_int32(value: Any) -> bool:
    return kind_of(value) == INT and not -(1 << 31) <= value < 1 << 31


def refuse(operation: str, advice: str = "") -> NoReturn:
    raise TraceError(f"{operation} cannot be traced{advice and '; '}{advice}")


class Tape:
    """Lines of `program.Node`s; one that repeats another is not written again.

    `torch.compile` may interpret this module, so it keeps to simple Python.
    """

    #: Whether the sum and the product of two bools are bools, and not ints.
    keeps_bools = False

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}

    def value(self, index: int, kind: str) -> "Traced":
        return Traced(self, index, kind)

    def outside(self, tensor: Any) -> "Table":
        """For a tensor that a hook has found in a closure, a global or another object."""
        refuse("a tensor from outside the variant", "make it an attribute")

    def number(self, kind: str, value: Any) -> "Traced":
        """For a Python number that a hook uses."""
        return self.constant(kind, value)

    def constant(self, kind: str, value: Any) -> "Traced":
        return self.write("constant", kind, text=repr(value))

    def place(self, index: "Traced", size: "Traced") -> "Traced":
        """The entry of an axis that an index reads."""
        return index.minimum(size - 1).maximum(0).int()

    def write(self, op: str, kind: str, *args: "Traced | Table", text: Any = "-") -> "Traced":
        line = " ".join([op, kind, str(text), *[str(arg._index) for arg in args]])
        if line not in self.lines:
            self.lines[line] = len(self.lines)
        return self.value(self.lines[line], kind)

    def lift(self, value: Any) -> "Traced":
        if isinstance(value, Traced):
            return value
        if isinstance(value, Table):
            refuse("a whole tensor", "index it on every axis")
        if is_tensor(value):
            return self.lift(self.outside(value)[()])
        if (kind := kind_of(value)) is None:
            refuse(f"a value of type {type(value).__name__}")
        if kind == INT and not -(1 << 31) <= value < 1 << 32:
            return self.cast(value, LONG)
        if kind == FLOAT:
            return self.number(FLOAT, float(value))
        return self.number(kind, int(value) - (1 << 32) if value >= 1 << 31 else int(value))

    def cast(self, value: Any, kind: str) -> "Traced":
        if kind == FLOAT and not isinstance(value, Traced) and kind_of(value):
            value = float(value)
        if kind == LONG and kind_of(value) == INT:
            if not -(1 << 63) <= value < 1 << 63:
                refuse(f"the integer {value}", "integers have 64 bits at most")
            return self.number(LONG, int(value))
        value = self.lift(value)
        return value if value._kind == kind else self.write("cast", kind, value)

    def alike(self, least: str, *values: Any) -> list["Traced"]:
        """Promoted to the widest of their kinds and `least`."""
        for value in values:
            kind = (not isinstance(value, Traced) and kind_of(value)) or self.lift(value)._kind
            if kind == INT and _exceeds_int32(value) and not 0 < value < 1 << 32:
                kind = LONG
            least = kind if _WIDTHS[kind] > _WIDTHS[least] else least
        return [self.cast(value, least) for value in values]


def _is_bool(value: Any) -> bool:
    return (value._kind if isinstance(value, Traced) else kind_of(value)) == BOOL


def _operation(op: str, least: str, swapped: bool = False, gives: str = "") -> Callable[..., Any]:
    def method(*operands: Any) -> "Traced":
        tape = operands[0]._tape
        operands = operands[::-1] if swapped else operands
        if tape.keeps_bools and op in ("add", "mul") and all(map(_is_bool, operands)):
            return tape.write("or" if op == "add" else "and", BOOL, *tape.alike(BOOL, *operands))
        upconverts = op in _BY_MAGNITUDE and any(map(_exceeds_int32, operands))
        if op in _BY_A_CONSTANT and kind_of(operands[1]) == INT and not _exceeds_int32(operands[1]):
            operands = operands[0], tape.constant(INT, operator.index(operands[1]))
        args = tape.alike(LONG if upconverts else least, *operands)
        if args[0]._kind == FLOAT and op in ("and", "or", "xor", "not", "shl", "shr"):
            refuse(f"a bitwise {op} of floats")
        return tape.write(op, gives or args[0]._kind, *args)

    return method


def _unary(op: str, least: str) -> Callable[..., Any]:
    method = _operation(op, least)
    return lambda self: method(self)


def _binary(op: str, least: str, swapped: bool = False, gives: str = "") -> Callable[..., Any]:
    method = _operation(op, least, swapped, gives)
    return lambda self, other: method(self, other)


def _refusal(operation: str, advice: str = "") -> Callable[..., Any]:
    return lambda *_, **__: refuse(operation, advice)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """For hooks: `if_true if condition else if_false`. `torch.where` does the same."""
    traced = [x for x in (condition, if_true, if_false) if isinstance(x, Traced)]
    if not (isinstance(condition, Traced) or (traced and is_tensor(condition))):
        return if_true if condition else if_false
    tape = traced[0]._tape
    choices = tape.alike(BOOL, if_true, if_false)
    return tape.write("where", choices[0]._kind, tape.cast(condition, BOOL), *choices)


class _Symbol:
    _tape: Tape
    _index: int

    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to us
    __array_function__ = _refusal("a NumPy function")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f".{name}")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """`torch.tanh(x)` is `x.tanh()`."""
        return call_of_torch(function, args, kwargs or {})


def symbols_in(args: Any, kwargs: Any) -> list[_Symbol]:
    """Among the arguments of a function of PyTorch, or in their tuple of indices."""
    flat = [y for x in (*args, *kwargs.values()) for y in (x if type(x) is tuple else (x,))]
    return [x for x in flat if isinstance(x, _Symbol)]


def call_of_torch(function: Any, args: Any, kwargs: Any) -> Any:
    name, symbols = SYNONYMS.get(function.__name__, function.__name__), symbols_in(args, kwargs)
    options = {key: value for key, value in kwargs.items() if key != "inplace"}
    if symbols and name == "__getitem__":
        return symbols[0]._tape.outside(args[0])[args[1]]
    if name not in METHODS or not (symbols and args) or kwargs.get("inplace"):
        refuse(f"torch.{function.__name__}")
    if name == "where" and function.__qualname__.partition(".")[0] != "TensorBase":
        named = [options[key] for key in ("input", "other") if key in options]
        return where(*args, *named)  # as a tensor's method, it has its condition second
    return getattr(symbols[0]._tape.lift(args[0]), name)(*args[1:], **options)


class Traced(_Symbol):
    """One bool, int32, int64 or float32. Its methods are named as PyTorch's."""

    def __init__(self, tape: Tape, index: int, kind: str) -> None:
        self._tape, self._index, self._kind = tape, index, kind

    __add__, __radd__ = _binary("add", INT), _binary("add", INT, True)
    __sub__, __rsub__ = _binary("sub", INT), _binary("sub", INT, True)
    __mul__, __rmul__ = _binary("mul", INT), _binary("mul", INT, True)
    __truediv__, __rtruediv__ = _binary("div", FLOAT), _binary("div", FLOAT, True)
    __floordiv__, __rfloordiv__ = _binary("floordiv", INT), _binary("floordiv", INT, True)
    __lshift__, __rlshift__ = _binary("shl", INT), _binary("shl", INT, True)
    __rshift__, __rrshift__ = _binary("shr", INT), _binary("shr", INT, True)
    __and__ = __rand__ = _binary("and", BOOL)
    __or__ = __ror__ = _binary("or", BOOL)
    __xor__ = __rxor__ = _binary("xor", BOOL)
    __lt__, __gt__ = _binary("lt", INT, False, BOOL), _binary("lt", INT, True, BOOL)
    __le__, __ge__ = _binary("le", INT, False, BOOL), _binary("le", INT, True, BOOL)
    __eq__, __ne__ = _binary("eq", INT, False, BOOL), _binary("ne", INT, False, BOOL)
    __invert__, __neg__ = _unary("not", BOOL), _unary("neg", INT)
    __abs__ = abs = _unary("abs", INT)
    __rpow__ = _binary("pow", FLOAT, True)
    minimum, maximum = _binary("minimum", INT), _binary("maximum", INT)
    logaddexp = _binary("logaddexp", FLOAT)
    exp, exp2 = _unary("exp", FLOAT), _unary("exp2", FLOAT)
    log, log2 = _unary("log", FLOAT), _unary("log2", FLOAT)
    tanh, sigmoid = _unary("tanh", FLOAT), _unary("sigmoid", FLOAT)
    sqrt, rsqrt = _unary("sqrt", FLOAT), _unary("rsqrt", FLOAT)
    floor = _unary("floor", FLOAT)
    add, sub, mul, neg, floor_divide = __add__, __sub__, __mul__, __neg__, __floordiv__
    lt, le, gt, ge, eq, ne = __lt__, __le__, __gt__, __ge__, __eq__, __ne__
    bitwise_and, bitwise_or, bitwise_xor, bitwise_not = __and__, __or__, __xor__, __invert__
    bitwise_left_shift, bitwise_right_shift = __lshift__, __rshift__
    clamp_min, clamp_max = maximum, minimum

    __bool__ = _refusal(
        "a choice by `if`, `and`, `or`, `not`, `min` or `max`",
        "use where(), `&`, `|`, `~`, .minimum() or .maximum()",
    )
    __float__ = _refusal("float(), or a function of `math`,", "use a method, such as .exp()")
    __int__ = __round__ = __trunc__ = _refusal("int() or round()", "use .int() or .floor()")
    __index__ = __hash__ = _refusal("use as a Python index, key or count", "index a tensor")
    __getitem__ = __iter__ = __len__ = _refusal("indexing a single number")
    __matmul__ = __rmatmul__ = _refusal("`@`")

    def __pos__(self) -> Any:
        return self

    def __mod__(self, other: Any) -> Any:
        if kind_of(other) == INT and not _exceeds_int32(other):  # a constant for both uses
            other = self._tape.constant(INT, operator.index(other))
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) not in (int, float) or exponent not in range(1, _LARGEST_POWER + 1):
            return self._tape.write("pow", FLOAT, *self._tape.alike(FLOAT, self, exponent))
        result = base = self._tape.alike(INT, self, exponent)[0]
        for _ in range(int(exponent) - 1):
            result = result * base
        return result

    def pow(self, exponent: Any) -> Any:
        return self**exponent

    def remainder(self, other: Any) -> Any:
        return self % other

    def div(self, other: Any, *, rounding_mode: str | None = None) -> Any:
        if rounding_mode is None:
            return self / other
        if rounding_mode == "floor":
            return self // other
        if rounding_mode != "trunc":
            refuse(f"a rounding_mode of {rounding_mode!r}")
        size = abs(self) // abs(other)
        return where((self < 0) ^ (other < 0), -size, size)

    def reciprocal(self) -> Any:
        return 1.0 / self

    def ceil(self) -> Any:
        return -(-self).floor() if self._kind == FLOAT else self

    def sign(self) -> Any:
        return self._tape.cast((self > 0) - (self < 0), self._kind)

    def log1p(self) -> Any:
        return (self + 1.0).log()

    def softplus(self) -> Any:
        return self.logaddexp(0.0)

    def logical_and(self, other: Any) -> Any:
        return self.bool() & self._tape.cast(other, BOOL)

    def logical_or(self, other: Any) -> Any:
        return self.bool() | self._tape.cast(other, BOOL)

    def logical_xor(self, other: Any) -> Any:
        return self.bool() ^ self._tape.cast(other, BOOL)

    def logical_not(self) -> Any:
        return ~self.bool()

    def masked_fill(self, mask: Any, value: Any) -> Any:
        return where(mask, self._tape.cast(value, self._kind), self)

    def full_like(self, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return self._tape.cast(fill_value, self._kind if dtype is None else _cast_to(dtype))

    def zeros_like(self, **options: Any) -> Any:
        return self.full_like(0, **options)

    def ones_like(self, **options: Any) -> Any:
        return self.full_like(1, **options)

    def new_full(self, size: Any, fill_value: Any, **options: Any) -> Any:
        if size not in ((), []):
            refuse(f"a new tensor of size {size}", "a hook has single numbers, of size ()")
        return self.full_like(fill_value, **options)

    def new_zeros(self, size: Any, **options: Any) -> Any:
        return self.new_full(size, 0, **options)

    def new_ones(self, size: Any, **options: Any) -> Any:
        return self.new_full(size, 1, **options)

    def square(self) -> Any:
        return self * self

    def relu(self) -> Any:
        return self.maximum(0)

    def clamp(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def where(self, condition: Any, other: Any) -> Any:
        return where(condition, self, other)

    def to(self, dtype: Any) -> Any:
        return self._tape.cast(self, dtype._kind if isinstance(dtype, Traced) else _cast_to(dtype))

    def type_as(self, other: Any) -> Any:
        return self.to(other if isinstance(other, Traced) else other.dtype)

    def bool(self) -> Any:
        return self._tape.cast(self, BOOL)

    def float(self) -> Any:
        return self._tape.cast(self, FLOAT)

    def int(self) -> Any:
        """Rounds a float towards zero, and keeps the low 32 bits of an int64."""
        return self._tape.cast(self, INT)

    def long(self) -> Any:
        return self._tape.cast(self, LONG)


METHODS = frozenset(vars(Traced))


def _cast_to(dtype: Any) -> str:
    if (name := str(dtype).split(".")[-1]) not in _CASTS:
        refuse(f"a cast to {name}", f"use one of {', '.join(_CASTS)}")
    return _CASTS[name]


class Table(_Symbol):
    """One of the variant's tensors, or what remains of it after some of its indices."""

    def __init__(
        self, tape: Tape, slot: int, dtype: str, ndim: int, places: tuple[Traced, ...] = ()
    ) -> None:
        self._tape, self._slot, self._dtype, self._places = tape, slot, dtype, places
        self.ndim = ndim - len(places)
        self._index = tape.write("table", dtype, text=f"{slot}:{ndim}")._index

    _whole = _refusal("arithmetic on a whole tensor", "index it on every axis")
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _whole
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __rtruediv__ = _whole
    __len__ = __iter__ = __bool__ = _refusal("len() of a tensor, or a loop over it", "use .shape")

    @property
    def shape(self) -> tuple[Traced, ...]:
        axes = range(len(self._places), len(self._places) + self.ndim)
        return tuple([self._tape.write("size", INT, self, text=axis) for axis in axes])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getitem__(self, indices: Any) -> Any:
        indices, places = indices if isinstance(indices, tuple) else (indices,), [*self._places]
        if len(indices) > self.ndim:
            refuse(f"{len(indices)} indices into {self.ndim} axes")
        for index, size in zip(indices, self.shape, strict=False):
            place = self._tape.lift(size + index if type(index) is int and index < 0 else index)
            if place._kind not in (INT, LONG):
                refuse(f"an index that is a {place._kind}", "use .int()")
            places.append(self._tape.place(place, size))
        if len(indices) == self.ndim:
            return self._tape.write("load", ELEMENTS[self._dtype], self, *places)
        rank = len(self._places) + self.ndim
        return Table(self._tape, self._slot, self._dtype, rank, tuple(places))
