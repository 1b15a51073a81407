"""Runs triton-paged-metadata's kernels on CPU tensors, in Triton's interpreter.

`TRITON_INTERPRET` is read when Triton is imported and holds for the whole process, where other
tests need the compiler. So this switches the interpreter on for one launch at a time. It also
checks every address against the launch's tensors, and corrects the interpreter's narrow floats.
"""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as triton
from triton.runtime.jit import JITFunction

from triton_paged_metadata import _launch

_FLOATS = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


def _convert_float(values, source, target, rounding):
    raw = torch.from_numpy(np.array(values, order="C").view(np.uint8))
    converted = raw.view(_FLOATS[source]).float().to(_FLOATS[target])
    return converted.view(torch.uint8).numpy().view(f"u{converted.element_size()}")


@cache
def _rewritten(function):
    return triton.InterpretedFunction(function).rewrite()


def _bounded(access, tensors, mask_at):
    spans = [
        (x.data_ptr(), 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)), x)
        for x in tensors
        if x.numel()
    ]

    def checked(pointers, *rest, **options):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max()) + size
            inside = any(a <= low and high <= a + n * x.element_size() for a, n, x in spans)
            assert inside and not (used % size).any(), "a kernel went outside its tensors"
        return access(pointers, *rest, **options)

    return checked


def _interpret(kernel, grid, *arguments):
    builder, tensors = triton.interpreter_builder, [x for x in arguments if torch.is_tensor(x)]
    arguments = [  # a cache's pointer is to bytes, whatever its tensor's type
        x.view(torch.uint8) if name == "cache" and x.element_size() == 1 else x
        for name, x in zip(kernel.arg_names, arguments, strict=True)
    ]
    patches = [
        (JITFunction, "__call__", lambda self, *a, **b: _rewritten(self.fn)(*a, **b)),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),  # slow, and mute
        (triton, "_convert_float", _convert_float),
        (builder, "create_masked_load", _bounded(builder.create_masked_load, tensors, 0)),
        (builder, "create_masked_store", _bounded(builder.create_masked_store, tensors, 1)),
    ]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, about NaN and about the interpreter itself
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(triton._patch_lang(tl.sum.fn).restore)  # for Triton's own library
        triton.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*arguments)


@contextmanager
def kernel_device():
    """The device on which the kernels run meanwhile: the GPU if there is one, else the CPU."""
    if torch.cuda.is_available():
        yield "cuda"
        return
    spy = mock.Mock(side_effect=_interpret)
    with mock.patch.object(_launch, "interpreter", spy):
        yield "cpu"
    # Without this, a test could end up comparing the reference with itself.
    assert spy.called, "no kernel ran"
