"""Compiles and launches kernels.

Triton's own launcher derives a kernel's types from each call's values, so a new length or stride
can cost a compile. Here the types come from the annotations, and a `Spec` holds all that is
static. The same spec compiles without a GPU, to the same entry of Triton's cache.
"""

import inspect
import subprocess
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ._cache import compile_or_repair, despite_the_cache
from ._checks import ALIGN_BYTES, expect
from ._torch_internals import current_stream, may_be_transformed
from ._wrappers import addressable, waited_for

P = TypeVar("P")

_MAX_PLANS = 1024
_USUAL_CAPABILITIES = 90, 100, 103  # every Triton that we accept knows these
_POINTERS = {
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
}
_SCALARS = {tl.int32: "i32", tl.int64: "i64"}
_OPTIONS = frozenset((int, bool, str, type(None)))
_plans: dict[tuple[Any, ...], Any] = {}

#: Tests set this to run kernels on CPU tensors. It has a `gpu`, and `run(spec, grid, arguments)`.
stand_in: Any = None


class Gpu(NamedTuple):
    capability: int  # 90 for Hopper
    sms: int


class Spec(NamedTuple):
    """A kernel takes its pointers, then its run-time ints, then its constants."""

    kernel: Any
    pointers: tuple[torch.dtype | str, ...]  # a string is Triton's type of a tensor map
    constants: tuple[Any, ...]
    warps: int
    aligned: tuple[str, ...] = ()  # the addresses and strides that are multiples of 16
    registers: int | None = None  # a thread's most
    unused: tuple[str, ...] = ()  # the parameters that this variant compiles out, as None
    starts_early: bool = False  # by programmatic dependent launch; it must wait for its inputs

    def compile(self, capability: int) -> Any:
        _check_target(capability)
        parameters = inspect.signature(self.kernel.fn).parameters
        names = list(parameters)
        fixed = names[len(names) - len(self.constants) :]
        types = {name: _SCALARS.get(p.annotation, "constexpr") for name, p in parameters.items()}
        pointers = (x if isinstance(x, str) else _POINTERS[x] for x in self.pointers)
        types.update(zip(names, pointers, strict=False), **dict.fromkeys(self.unused, "constexpr"))
        constants = dict.fromkeys(self.unused) | dict(zip(fixed, self.constants, strict=True))
        hints = {(names.index(name),): [["tt.divisibility", ALIGN_BYTES]] for name in self.aligned}
        source = _source_type(self.kernel)(self.kernel, types, constants, hints)
        options = {"num_warps": self.warps, "maxnreg": self.registers, "enable_fp_fusion": True}
        options["launch_pdl"] = self.starts_early
        return compile_or_repair(source, GPUTarget("cuda", capability, 32), options)


@cache
def _check_target(capability: int) -> None:
    """Triton compiles for the exact GPU, and can abort the process on one that it does not know."""
    if capability not in _USUAL_CAPABILITIES:
        from triton.backends.nvidia.compiler import get_ptxas

        usage = subprocess.check_output([get_ptxas(capability).path, "--help"], text=True)
        if f"'sm_{capability}a'" not in usage:
            raise NotImplementedError(
                f"the indexer needs a Triton that knows compute capability {capability / 10}, "
                f"got {triton.__version__}: install a later one"
            )


def _source_type(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


def runs_kernel(name: str, x: Any) -> bool:
    """Else the reference runs, and it reports an argument that is no tensor."""
    if not isinstance(x, Tensor):
        return False
    if not x.is_cuda and not x.is_cpu:
        raise NotImplementedError(f"{name} must be on a CUDA device or the CPU, got {x.device}")
    return x.is_cuda or stand_in is not None


def check_capability(capability: int) -> None:
    wanted = "have compute capability 9.0 or later"
    expect(capability >= 90, "the GPU", wanted, capability / 10, NotImplementedError)


def gpu_of(device: torch.device) -> Gpu:
    if stand_in is not None:
        return stand_in.gpu
    found = torch.cuda.get_device_properties(device)
    check_capability(capability := 10 * found.major + found.minor)
    return Gpu(capability, found.multi_processor_count)


@cache
def _loaded(spec: Spec, device: torch.device) -> Any:
    """Triton loads a kernel onto the current device, so each device has its own."""

    def load() -> Any:
        kernel = spec.compile(gpu_of(device).capability)
        kernel[1, 1, 1]  # asking for a launcher loads it
        return kernel

    return despite_the_cache(load)


def _address_or_map(x: Any) -> Any:
    return waited_for(x).data_ptr() if isinstance(x, Tensor) else x


class Launch:
    """A kernel with its grid and run-time ints. Calling it with tensors and their maps runs it."""

    def __init__(self, spec: Spec, device: torch.device, programs: int, *scalars: int) -> None:
        expect(programs < 1 << 31, "the call", "need fewer than 2^31 programs", programs)
        self._spec, self._device, self._grid = spec, device, (int(programs), 1, 1)
        self._rest = *map(int, scalars), *spec.constants
        self._run: Any = None

    def __call__(self, *tensors: Any) -> None:
        index = self._device.index
        if self._grid[0] == 0:
            return
        if stand_in is not None:
            stand_in.run(self._spec, self._grid, (*map(waited_for, tensors), *self._rest))
        elif index == torch.cuda.current_device():
            self._start(tensors, index)
        else:
            with torch.cuda.device(index):
                self._start(tensors, index)

    def _start(self, tensors: tuple[Any, ...], index: int) -> None:
        if self._run is None:
            self._run = _loaded(self._spec, self._device)[self._grid]
        stream = current_stream(index)
        addresses = [x.data_ptr() if type(x) is Tensor else _address_or_map(x) for x in tensors]
        self._run(*addresses, *self._rest, stream=stream)


def planned(make: Callable[..., P]) -> Callable[..., P]:
    """Keeps what `make` returns by its arguments' shapes, strides and options, not addresses.

    `make` must pass each tensor to `check_tensor`, which refuses what a kernel cannot address.
    """

    @wraps(make)
    def get(*arguments: Any) -> P:
        if may_be_transformed():  # the wrappers of torch.func look like any tensor
            return make(*map(addressable, arguments))
        try:
            parts: list[Any] = [make]
            for x in arguments:
                if (kind := type(x)) in _OPTIONS:
                    parts += x, kind
                elif (kind is Tensor and not x.is_neg()) or isinstance(x := addressable(x), Tensor):
                    parts += x.shape, x.stride(), x.dtype, x.device
                else:
                    parts += x, type(x)
            return _plans[key := tuple(parts)]
        except KeyError:
            pass
        except (TypeError, RuntimeError):  # planning says what is wrong
            return make(*map(addressable, arguments))
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = make(*map(addressable, arguments))
        return plan

    return get


def written(x: Tensor) -> Tensor:
    """Tells autograd that a kernel writes `x`."""
    torch.autograd.graph.increment_version(x)
    return x


def output(out: Tensor | None, shape: tuple[int, int], dtype: torch.dtype, like: Tensor) -> Tensor:
    return like.new_empty(shape, dtype=dtype) if out is None else written(out)
