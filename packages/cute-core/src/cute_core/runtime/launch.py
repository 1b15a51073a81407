"""Runs a call's launches: on a GPU from the kernel cache, or through a test's hook."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from . import cache, hook
from .architectures import ARCHITECTURES
from .checks import ALIGN_BYTES, expect
from .gpus import Device, context_test, made_current, require_driver
from .spec import Launch, Source, Spec, tensor_names
from .specialize import has_symbols
from .unrolled import unrolled

#: Takes the tensors' addresses and a stream.
Run = Callable[[Sequence[int], int], None]


class Apart(NamedTuple):
    """Two tensors that must not overlap. It is noticed if one starts in the other's solid bytes."""

    name: str
    other: str
    rule: str
    may_coincide: bool = False
    solid_bytes: Sequence[int] = (1, 1)  # of each; the planner fills them in


class Launcher(NamedTuple):
    """A plan's code, which many shapes share, and its numbers."""

    make_run: Callable[..., Run]  # takes the numbers
    convert: Callable[[Any], Any]
    words: list[Any]  # for each launch
    distances: list[int]  # in bytes

    def ready(self) -> Run:
        return self.make_run(*map(self.convert, self.words), *self.distances)


class Plan(NamedTuple):
    """A call's launches, less the addresses of its tensors. None runs if the first has no CTA."""

    launches: Sequence[Launch]
    apart: Sequence[Apart] = ()
    workspace_bytes: int = 0
    wants_counter: bool = False  # one would balance the tiles better than a static schedule
    others: Sequence[Spec] = ()  # the kernels that the same call can need with other lengths

    def bind(self, device: Device, names: Sequence[str], aligned: Mapping[str, str]) -> Launcher:
        """For the addresses of the tensors with these `names`, in that order. Others are absent.

        `aligned` has those that must start at a multiple of `ALIGN_BYTES`, each with its name for
        the error. The result is one expression, as loops over the tensors would cost microseconds:

            [(addresses[0] | addresses[1]) % 16 and misaligned(addresses),
             kernel0(words0, stream, addresses[0], 0, addresses[1] + distance0)]
        """
        at = {name: f"addresses[{i}]" for i, name in enumerate(names)}
        launches = [x for x in self.launches if x.grid] if self.launches[0].grid else []
        simulated = hook.installed is not None and device == hook.installed.device
        for spec in self.others if launches and not simulated else ():
            cache.load(spec)  # now, so that new lengths never wait for the compiler

        low_bits = " | ".join(at[name] for name in aligned) or "0"
        actions = [f"({low_bits}) % {ALIGN_BYTES} and misaligned(addresses)"]
        scope: dict[str, Any] = {"misaligned": partial(_misaligned, names, aligned)}
        distances: list[int] = []

        def variable(distance: int) -> str:
            """It varies with the shapes, so it is not part of the text."""
            distances.append(distance)
            return f"distance{len(distances) - 1}"

        for i, pair in enumerate(self.apart):
            ahead, behind = pair.solid_bytes
            gap = f"{at[pair.other]} - {at[pair.name]}"
            overlaps = f"{variable(-behind)} < {gap} < {variable(ahead)}"
            differs = f" and {at[pair.other]} != {at[pair.name]}" if pair.may_coincide else ""
            actions.append(f"{overlaps}{differs} and overlapping{i}()")
            scope[f"overlapping{i}"] = partial(expect, False, pair.name, pair.rule, "shared bytes")
        for i, launch in enumerate(launches):
            taken = tensor_names(launch.spec)
            if simulated:
                taken = tuple(dict.fromkeys((*taken, *launch.tensors)))
            scope[f"kernel{i}"] = partial(_simulate, taken) if simulated else _load(launch.spec)
            addresses = _address_expressions(launch, taken, at, variable)
            actions.append(f"kernel{i}(words{i}, stream, {', '.join(addresses)})")

        numbers = [f"words{i}" for i in range(len(launches))]
        parameters = ", ".join(numbers + [f"distance{i}" for i in range(len(distances))])
        run = f"lambda addresses, stream: [{', '.join(actions)}]"
        if simulated:
            return Launcher(unrolled(parameters, run, **scope), lambda x: x, launches, distances)

        import tvm_ffi

        def in_context(numbers: list[Any], addresses: Sequence[int], stream: int) -> None:
            with made_current(device.ordinal):
                make_run(*numbers)(addresses, stream)

        run += f" if is_current() else in_context([{parameters}], addresses, stream)"
        scope |= {"is_current": context_test(device.ordinal), "in_context": in_context}
        make_run = unrolled(parameters, run, **scope)
        # Words that are the same for all sizes, as the combine kernel's often are, convert once.
        words = [x if has_symbols(x) else tvm_ffi.Array(x) for x in map(Launch.words, launches)]
        return Launcher(
            make_run, lambda x: tvm_ffi.Array(x) if type(x) is list else x, words, distances
        )


def run_launch(launch: Launch, device: Device, addresses: Mapping[str, int], stream: int) -> None:
    """For a kernel that has no `Operation`."""
    Plan([launch]).bind(device, list(addresses), {}).ready()(list(addresses.values()), stream)


def _misaligned(names: Sequence[str], aligned: Mapping[str, str], given: Sequence[int]) -> None:
    addresses = dict(zip(names, given, strict=True))
    wanted = f"start at a multiple of {ALIGN_BYTES} bytes"
    for name, label in aligned.items():
        expect(addresses[name] % ALIGN_BYTES == 0, label, wanted, f"address {addresses[name]:#x}")


def _address_expressions(
    launch: Launch, taken: Sequence[str], at: Mapping[str, str], variable: Callable[[int], str]
) -> list[str]:
    """`at` has an expression for each of the caller's tensors, and `variable` names a number."""

    def address(name: str) -> str:
        source = launch.sources.get(name, Source(name))
        if source.name not in at or source.offset == 0:
            return at.get(source.name, "0")
        return f"{at[source.name]} + {variable(source.offset)}"

    # Nothing is read from an empty tensor, but a tensor map still needs a valid address.
    empty = [name for name, x in launch.tensors.items() if 0 in x.shape]
    stand_in = next((name for name in launch.tensors if name not in empty), "")
    return [address(stand_in if name in empty else name) for name in taken]


def _load(spec: Spec) -> Callable[..., None]:
    require_driver()
    if spec.arch in ARCHITECTURES and not ARCHITECTURES[spec.arch].run_on_hardware:
        _warn_once(spec.arch)
    return cache.load(spec)


@functools.cache
def _warn_once(arch: str) -> None:
    warnings.warn(
        f"this call's {arch} kernels are simulated only: their authors have never run them on this "
        "kind of GPU. Check them with `cute-attention selftest`.",
        stacklevel=2,
    )


def _simulate(names: Sequence[str], launch: Launch, stream: int, *addresses: int) -> None:
    assert hook.installed is not None
    hook.installed.run(launch, dict(zip(names, addresses, strict=True)))
