"""The base class of operations."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, TypeVar

from ..attention.variants.arguments import check_limits, check_lse, check_not_empty
from ..attention.variants.binding import PLAIN, Bound
from ..runtime import checks
from ..runtime.checks import expect
from ..runtime.spec import Pointer
from .arguments import Option, TensorArgument

Self = TypeVar("Self", bound="Operation")


class ResultShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def split_pair(name: str, x: Any) -> tuple[Any, Any]:
    """A whole tensor and None, or the two of a (latent, rotary) pair."""
    if not isinstance(x, (tuple, list)):
        return x, None
    got = f"{len(x)} items" if len(x) != 2 else "None in it"
    expect(len(x) == 2 and x[1] is not None, name, "be a tensor or a (latent, rotary) pair", got)
    return x[0], x[1]


class Operation:
    """A subclass declares its `arguments` as class attributes, in the order of its op's schema.

    The declarations then move to `tensors` and `options`, and the attributes become defaults.
    An instance is one call. Its tensors are `TensorInfo`s for checking and planning, and None if
    they are left out. A reference implementation takes one that holds real tensors.
    """

    name: ClassVar[str]
    tensors: ClassVar[dict[str, TensorArgument]]
    options: ClassVar[dict[str, Option]]  # all except the variant
    declared: ClassVar[dict[str, TensorArgument | Option]]
    labels: ClassVar[dict[str, str]]  # how errors name each tensor
    result_names: ClassVar[tuple[str, ...]]
    required_inputs: ClassVar[frozenset[str]]
    pointers: ClassVar[Any]  # a `Pointer` to each tensor: `pointers.q`

    variant: Bound = PLAIN

    def __init_subclass__(cls) -> None:
        cls.declared = {
            n: x for n, x in vars(cls).items() if isinstance(x, (TensorArgument, Option))
        }
        cls.tensors, cls.options = {}, {}
        for name, argument in cls.declared.items():
            if isinstance(argument, TensorArgument):
                cls.tensors[name] = argument._replace(label=argument.label or name)
            elif argument.kind != "variant":
                cls.options[name] = argument
            setattr(cls, name, getattr(argument, "default", None))
        cls.labels = {name: x.label for name, x in cls.tensors.items()}
        cls.required_inputs = frozenset(
            name for name, x in cls.tensors.items() if x.required and x.role == "input"
        )
        cls.result_names = tuple(name for name, x in cls.tensors.items() if x.role == "result")
        cls.pointers = SimpleNamespace(**{name: Pointer(name) for name in cls.tensors})

    def __init__(self, **arguments: Any) -> None:
        if unknown := arguments.keys() - self.declared.keys() - {"variant"}:
            raise TypeError(f"{self.name} has no argument {unknown.pop()}")
        vars(self).update(arguments)

    @classmethod
    def of(cls: type[Self], arguments: Mapping[str, Any]) -> Self:
        """From a public function's arguments: this splits pairs, and ignores undeclared names."""
        given = {name: x for name, x in arguments.items() if name in cls.declared}
        for name, tensor in cls.tensors.items():
            if first := tensor.second_of:
                given[first], given[name] = split_pair(first, given[first])
        return cls(**given)

    @classmethod
    def parse_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        parsed = {}
        for name, option in cls.options.items():
            value = given.get(name, option.default)
            parsed[name] = value if value is option.default else option.parse(name, value)
        return parsed

    def replace(self: Self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def given(self) -> dict[str, Any]:
        """Its tensors and its variant's, by name. A launch lists the workspace's parts itself."""
        own = {name: getattr(self, name) for name in self.tensors if name != "workspace"}
        return {name: x for name, x in own.items() if x is not None} | self.variant.named

    @property
    def batch(self) -> int:
        call: Any = self
        if call.cu_seqlens_q is None:
            return call.q.shape[0]
        shape = call.cu_seqlens_q.shape
        expect(len(shape) == 1 and shape[0] > 0, "cu_seqlens_q", "have shape (batch + 1,)", shape)
        return shape[0] - 1

    def results(self) -> dict[str, ResultShape]:
        """What each result would be, wanted or not."""
        raise NotImplementedError

    def wants(self, result: str) -> bool:
        asker = self.tensors[result].wanted_by
        return not asker or ((value := getattr(self, asker)) is not None and value is not False)

    def check_operands(self) -> None:
        """Reject ranks and dtypes without a meaning. Declared checks may count on the rest."""

    def check_combination(self) -> None:
        """Reject arguments that pass their own checks, and have no meaning together."""

    def check(self) -> None:
        """Reject what has no meaning, on any device."""
        self.check_operands()
        for name, tensor in self.tensors.items():
            if tensor.check and (x := getattr(self, name)) is not None:
                tensor.check(tensor.label, x, self)
        self.check_combination()
        if self.variant.program:
            call: Any = self
            check_not_empty(self.variant, self.batch > 0 and 0 not in call.q.shape)
            check_lse(self.variant, call.lse or getattr(self, "return_lse", False))
        for name, (shape, dtype) in self.results().items():
            if (x := getattr(self, name)) is not None:
                checks.check_output(name, x, shape)
                wanted = f"be {dtype} for this q" if name == "out" else f"be {dtype}"
                expect(x.dtype == dtype, name, wanted, x.dtype, TypeError)

    def check_kernel_limits(self) -> None:
        """Reject what the kernels cannot use in place."""
        check_limits(self.variant)
        for name, tensor in self.tensors.items():
            if (x := getattr(self, name)) is not None:
                if tensor.aligned_rows:
                    checks.check_strides(tensor.label, x)
                if tensor.contiguous:
                    checks.check_contiguous(tensor.label, x)
