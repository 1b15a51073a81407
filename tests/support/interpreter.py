"""Runs triton-paged-metadata's kernels on CPU tensors: in Triton's interpreter, or as PTX.

`TRITON_INTERPRET` is read when Triton is imported and holds for the whole process, where other
tests need the compiler. So this switches the interpreter on for one launch at a time. It also
checks every address against the launch's tensors, and corrects the interpreter's narrow floats.
"""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as triton
from triton.runtime.jit import JITFunction

import ptxsim
from triton_paged_metadata import _launch
from triton_paged_metadata._precompile import capability_of

_FLOATS = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}
#: Triton leaves these out of its pipelined products. A race or a missing wait is still an error.
_OMITTED_FENCES = {
    "fence.proxy.async",
    "tcgen05.fence::before_thread_sync",
    "tcgen05.fence::after_thread_sync",
}


def _convert_float(values, source, target, rounding):
    raw = torch.from_numpy(np.array(values, order="C").view(np.uint8))
    converted = raw.view(_FLOATS[source]).float().to(_FLOATS[target])
    return converted.view(torch.uint8).numpy().view(f"u{converted.element_size()}")


@cache
def _rewritten(function):
    return triton.InterpretedFunction(function).rewrite()


def _extents(arguments):
    def end(x):
        last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return [(x.data_ptr(), end(x)) for x in arguments if torch.is_tensor(x) and x.numel()]


def _bounded(access, extents, mask_at):
    def checked(pointers, *rest, **options):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max()) + size
            inside = any(start <= low and high <= end for start, end in extents)
            assert inside and not (used % size).any(), "a kernel went outside its tensors"
        return access(pointers, *rest, **options)

    return checked


def _interpret(spec, grid, arguments, _):
    kernel, builder, extents = spec.kernel, triton.interpreter_builder, _extents(arguments)
    arguments = [  # a cache's pointer is to bytes, whatever its tensor's type
        x.view(torch.uint8) if name == "cache" and x.element_size() == 1 else x
        for name, x in zip(kernel.arg_names, arguments, strict=True)
    ]
    patches = [
        (JITFunction, "__call__", lambda self, *a, **b: _rewritten(self.fn)(*a, **b)),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),  # slow, and mute
        (triton, "_convert_float", _convert_float),
        (builder, "create_masked_load", _bounded(builder.create_masked_load, extents, 0)),
        (builder, "create_masked_store", _bounded(builder.create_masked_store, extents, 1)),
    ]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, about NaN and about the interpreter itself
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(triton._patch_lang(tl.sum.fn).restore)  # for Triton's own library
        triton.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*arguments)


_compiled = cache(_launch.Spec.compile)


def _simulate(spec, grid, arguments, gpu):
    kernel, passed = _compiled(spec, gpu.capability), len(arguments) - len(spec.constants)
    values = [x.data_ptr() if torch.is_tensor(x) else x for x in arguments[:passed]]
    launch = ptxsim.Launch(
        ptx=kernel.asm["ptx"],
        arguments=[*values, 0, 0],  # Triton adds two scratch pointers
        grid=grid,
        block=(32 * kernel.metadata.num_warps, 1, 1),
        shared_bytes=kernel.metadata.shared,
        extents=_extents(arguments),
    )
    report = ptxsim.simulate(launch, strict=False)
    assert set(report.warnings) <= _OMITTED_FENCES, report.warnings


@contextmanager
def kernel_device(arch=None):
    """The device on which the kernels run meanwhile: the GPU if there is one, else the CPU.

    There the interpreter runs them, or the PTX simulator if an architecture is named.
    """
    if torch.cuda.is_available():
        yield "cuda"
        return
    gpu, launched = _launch.Gpu(capability_of(arch or "sm_90a"), sms=2), []

    def run(spec, grid, arguments):
        launched.append(spec)
        (_simulate if arch else _interpret)(spec, grid, arguments, gpu)

    stand_in = SimpleNamespace(gpu=gpu, run=run)
    with mock.patch.multiple(_launch, stand_in=stand_in, _plans={}):
        yield "cpu"
    # Without this, a test could end up comparing the reference with itself.
    assert launched, "no kernel ran"
