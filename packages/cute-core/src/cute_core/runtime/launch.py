"""Runs a call's launches: on a GPU from the kernel cache, or through a test's hook."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ..errors import UnsupportedDeviceError
from . import cache
from .checks import ALIGN_BYTES, check_address
from .gpus import Device, get_device, is_current, made_current, require_driver
from .spec import Launch
from .tensors import CPU, CUDA
from .unrolled import unrolled

Run = Callable[[Sequence[int], int], None]


class _Hook(Protocol):
    """Stands in for a GPU whose memory is the host's. Only tests install one."""

    device: Device
    counter: int  # the address of its one stream's

    def run(self, launch: Launch, addresses: tuple[int, ...]) -> None: ...


_hook: _Hook | None = None


@contextmanager
def hooked(hook: _Hook | None) -> Iterator[None]:
    global _hook
    previous, _hook = _hook, hook
    try:
        yield
    finally:
        _hook = previous


def runs_host_tensors() -> bool:
    return _hook is not None


def device_of(device_type: int, ordinal: int) -> Device:
    """The device that runs kernels on tensors with this DLPack device."""
    if device_type == CUDA:
        return get_device(ordinal)
    if device_type == CPU and _hook is not None:
        return _hook.device
    raise UnsupportedDeviceError(
        f"kernels take CUDA tensors (DLPack device type {CUDA}), got type {device_type}"
    )


class Source(NamedTuple):
    """Where a slot's address comes from: a tensor of the caller's, and how many bytes into it."""

    name: str
    offset: int = 0


class Step(NamedTuple):
    launch: Launch
    sources: Sequence[Source]  # by slot


class Call(NamedTuple):
    """A planned call, less the addresses of its tensors."""

    device: Device
    steps: Sequence[Step]
    aligned: Sequence[str] = ()  # to `ALIGN_BYTES`
    apart: Sequence[
        tuple[str, str, str]
    ] = ()  # two tensors, and the rule that equal addresses break
    workspace_bytes: int = 0
    wants_counter: bool = False  # one would balance the tiles better than dealing them out does

    def bind(self, names: Sequence[str]) -> Run:
        """A function of (the addresses of these tensors, stream) that enqueues the launches.

        Other tensors are absent. All the work that does not depend on addresses is done here.
        """
        at = {name: f"addresses[{i}]" for i, name in enumerate(names)}
        aligned = " | ".join(at[name] for name in self.aligned if name in at) or "0"
        pairs = "".join(f" or {at[a]} == {at[b]}" for a, b, _ in self.apart if a in at and b in at)
        actions = [f"(({aligned}) % {ALIGN_BYTES}{pairs}) and check(addresses)"]
        scope: dict[str, Any] = {"check": functools.partial(self._check, names)}
        on_gpu, ordinal = _hook is None or self.device != _hook.device, self.device.ordinal
        for i, (launch, sources) in enumerate(self.steps):
            if launch.grid and self.steps[0].launch.grid:
                slots = _slot_addresses(launch, sources, at)[: launch.slots if on_gpu else None]
                kernel, words = _load(launch) if on_gpu else (_run_hooked, launch)
                scope |= {f"kernel{i}": kernel, f"words{i}": words}
                actions.append(f"kernel{i}(words{i}, stream, {', '.join(slots)})")
        enqueue = unrolled("addresses, stream", f"[{', '.join(actions)}]", **scope)

        def run(addresses: Sequence[int], stream: int) -> None:
            if is_current(ordinal):
                enqueue(addresses, stream)
            else:
                with made_current(ordinal):
                    enqueue(addresses, stream)

        return run if on_gpu else enqueue

    def _check(self, names: Sequence[str], given: Sequence[int]) -> None:
        addresses = dict(zip(names, given, strict=True))
        for name in self.aligned:
            check_address(name, addresses.get(name, 0))
        for name, other, rule in self.apart:
            if addresses.get(name) and addresses[name] == addresses.get(other):
                raise ValueError(f"{name} must {rule}, got the same address")


def launcher(launch: Launch, device: Device, *later: Launch) -> Run:
    """`Call.bind` for a caller that has each slot's address. `later` launches share the slots."""
    names = [str(slot) for slot in range(len(launch.tensors))]
    sources = [Source(name) for name in names]
    return Call(device, [Step(one, sources) for one in (launch, *later)]).bind(names)


def _slot_addresses(launch: Launch, sources: Sequence[Source], at: dict[str, str]) -> list[str]:
    """As expressions. `at` has one for each tensor that is given."""
    slots = [at[name] + f" + {n}" * (n > 0) if name in at else "0" for name, n in sources]
    # Nothing is read from an empty tensor, but a tensor map still needs a valid address.
    sized = {i: 0 not in x.shape for i, x in enumerate(launch.tensors) if x is not None}
    stand_in = next((slots[i] for i in sized if sized[i]), "0")
    return [slot if sized.get(i, True) else stand_in for i, slot in enumerate(slots)]


def _load(launch: Launch) -> tuple[Callable[..., None], Any]:
    """The compiled host function, and its first argument."""
    import tvm_ffi

    require_driver()
    if not launch.spec.proven:
        _warn_once(launch.spec.arch)
    return cache.load(launch.spec), tvm_ffi.convert(launch.words())


@functools.cache
def _warn_once(arch: str) -> None:
    warnings.warn(
        f"this call's {arch} kernels are simulated only: their authors have never run them on this "
        "kind of GPU. Check them with `cute-attention selftest`.",
        stacklevel=2,
    )


def _run_hooked(launch: Launch, stream: int, *addresses: int) -> None:
    assert _hook is not None
    _hook.run(launch, addresses)
