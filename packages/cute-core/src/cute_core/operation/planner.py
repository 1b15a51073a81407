"""Checks and plans an operation's calls, for any front end."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from ..attention.variants.binding import Bound
from ..runtime.checks import check_contiguous, expect
from ..runtime.gpus import Device
from ..runtime.launch import Launcher, Plan
from ..runtime.specialize import Specializer
from ..runtime.tensors import TensorInfo
from .declaration import Operation

#: From a front end that allocates, a plan gets these, and then says how much of them it needs.
_ANY_SCRATCH = {
    "counter": TensorInfo.contiguous((1,), "int32"),
    "workspace": TensorInfo.contiguous((1 << 62,), "uint8"),
}
_clearers: list[Callable[[], None]] = []


def on_forget(clear: Callable[[], None]) -> None:
    """For whatever keeps plans."""
    _clearers.append(clear)


def forget_plans() -> None:
    """For tests and tuning scripts that change a heuristic, or the device of host tensors."""
    for clear in _clearers:
        clear()


class Prepared(NamedTuple):
    """The launcher takes the addresses of the given tensors, then of what is to be allocated.

    That is the `results`, a zeroed int32 if it `needs_counter`, and any workspace.
    """

    launcher: Launcher
    results: dict[str, TensorInfo]
    needs_counter: bool
    workspace_bytes: int  # that the call needs, given or not


def sizes_of(tensors: Mapping[str, TensorInfo]) -> list[int]:
    return [n for x in tensors.values() for n in (*x.shape, *x.strides)]


class Planner:
    def __init__(self, operation: type[Operation], plan: Callable[[Any, Device], Plan]) -> None:
        """`plan` takes a call that has passed its checks and has all its results."""
        self.operation, self.plan = operation, plan
        self._specializer = lru_cache(maxsize=1024)(self._new_specializer)
        on_forget(self._specializer.cache_clear)

    def preparer(
        self,
        device: Device,
        tensors: Mapping[str, TensorInfo],
        options: Mapping[str, Any],
        variant: Bound,
        allocates: bool,
    ) -> Callable[[Sequence[int]], Prepared]:
        """For calls that differ from this one in sizes alone, which it takes as `sizes_of` gives.

        `tensors` has those that are given, and the variant's after them.
        """
        specializer = self._specializer(
            device=device,
            allocates=allocates,
            kinds=tuple((name, len(x.shape), x.dtype) for name, x in tensors.items()),
            program=variant.program,
            floats=len(variant.floats),
            **self.operation.parse_options(options),
        )
        numbers = *variant.floats, *variant.ints
        return lambda sizes: specializer((*sizes, *numbers))

    def _new_specializer(
        self, device: Device, allocates: bool, kinds: Any, program: str, floats: int, **options: Any
    ) -> Specializer[Prepared]:
        """Takes all of a call but its sizes, its strides and its variant's numbers."""

        def prepare(numbers: Sequence[Any]) -> Prepared:
            left = iter(numbers)
            tensors = {
                name: TensorInfo(tuple(islice(left, rank)), tuple(islice(left, rank)), dtype)
                for name, rank, dtype in kinds
            }
            variant = Bound(program, floats=tuple(islice(left, floats)), ints=tuple(left))
            call = self.operation(**options, variant=variant).holding(tensors)
            return self._prepare(call, list(tensors), device, allocates)

        return Specializer(prepare)

    def _prepare(self, call: Any, names: list[str], device: Device, allocates: bool) -> Prepared:
        """`names` are those of the given tensors."""
        call.check()
        declared = call.tensors
        absent = declared.keys() - names if allocates else ()
        results = {n: x for n, x in call.results().items() if n in absent and call.wants(n)}
        scratch = {name: x for name, x in _ANY_SCRATCH.items() if name in absent}
        whole = call.replace(**results, **scratch)
        whole.check_kernel_limits()
        plan = self.plan(whole, device)

        sized = [name for name, x in call.given().items() if name in declared and 0 not in x.shape]
        aligned = {name: declared[name].label for name in sized if declared[name].aligned_rows}
        if "workspace" in names:
            _check_workspace(call.workspace, plan.workspace_bytes)
            aligned |= {"workspace": "workspace"} if plan.workspace_bytes else {}
        needs = {"counter": plan.wants_counter, "workspace": plan.workspace_bytes > 0}
        names += [*results, *(name for name in scratch if needs[name])]
        apart = [
            x._replace(solid_bytes=[getattr(call, name).solid_bytes for name in (x.name, x.other)])
            for x in plan.apart
            if x.name in sized and x.other in sized
        ]
        launcher = plan._replace(apart=apart).bind(device, names, aligned)
        needs_counter = "counter" in scratch and plan.wants_counter
        return Prepared(launcher, results, needs_counter, plan.workspace_bytes)


def _check_workspace(given: TensorInfo, size: int) -> None:
    fits = given.dtype == "uint8" and len(given.shape) == 1 and given.shape[0] >= size
    wanted = f"be uint8 with one axis, of at least {size} bytes for this call"
    expect(fits, "workspace", wanted, f"{given.dtype} of shape {given.shape}")
    check_contiguous("workspace", given)
