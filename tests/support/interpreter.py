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
import triton.experimental.gluon.language  # or a launch imports it, and it keeps the patched names
import triton.language as tl
from triton.runtime import interpreter as triton
from triton.runtime.jit import JITFunction

import ptxsim
from ptxsim.forms import checked_forms
from support.triton_ptx import OMITTED_FENCES, extents, launch_of
from triton_paged_metadata import _launch, _logits_plan
from triton_paged_metadata._precompile import capability_of
from triton_paged_metadata._sm90 import plan as hopper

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


def _bounded(access, spans, mask_at):
    def checked(pointers, *rest, **options):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        mask = rest[mask_at]
        mask.data = mask.data.astype(bool)  # a broadcast scalar is an int, which 3.9 refuses
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if used.size:
            low, high = int(used.min()), int(used.max()) + size
            inside = any(start <= low and high <= end for start, end in spans)
            assert inside and not (used % size).any(), "a kernel went outside its tensors"
        return access(pointers, *rest, **options)

    return checked


def _interpret(spec, grid, arguments):
    kernel, builder, spans = spec.kernel, triton.interpreter_builder, extents(arguments)
    arguments = [  # a cache's pointer is to bytes, whatever its tensor's type
        x.view(torch.uint8) if name == "cache" and x.element_size() == 1 else x
        for name, x in zip(kernel.arg_names, arguments, strict=True)
    ]
    arguments = [
        None if n in spec.unused else x for n, x in zip(kernel.arg_names, arguments, strict=True)
    ]
    patches = [
        (JITFunction, "__call__", lambda self, *a, **b: _rewritten(self.fn)(*a, **b)),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),  # slow, and mute
        (triton, "_convert_float", _convert_float),
        (builder, "create_masked_load", _bounded(builder.create_masked_load, spans, 0)),
        (builder, "create_masked_store", _bounded(builder.create_masked_store, spans, 1)),
    ]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, about NaN and about the interpreter itself
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(triton._patch_lang(tl.sum.fn).restore)  # for Triton's own library
        triton.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*arguments)


_compiled = cache(_launch.Spec.compile)


def _simulate(spec, grid, arguments, gpu, **options):
    """Gluon's kernels have their fences written out, so they are held to all of the manual."""
    launch = launch_of(_compiled(spec, gpu.capability), grid, arguments)
    report = ptxsim.simulate(launch, strict=spec.kernel.is_gluon(), sms=gpu.sms, **options)
    assert set(report.warnings) <= OMITTED_FENCES, report.warnings
    # `.tile` is a TMA load's default mode: CuTe DSL writes it out, and Triton does not.
    checked = {x for form in checked_forms() for x in (form, form.replace(".tile.", "."))}
    unchecked = report.forms - checked
    assert report.target == "sm_90a" or not unchecked, f"unchecked forms: {sorted(unchecked)}"
    return report


@contextmanager
def stand_in(arch=None, sms=2, **options):
    """The interpreter runs the kernels meanwhile; or for Gluon or an `arch`, the PTX simulator.

    Without an `arch`, paged logits take the Triton kernel of other GPUs, which needs no compile.
    Yields a list that gets an entry for each launch: the simulator's report. The `options` are
    `ptxsim.simulate`'s.
    """
    gpu, reports = _launch.Gpu(capability_of(arch or "sm_90a"), sms), []

    def run(spec, grid, arguments):
        if arch or spec.kernel.is_gluon():
            reports.append(
                _simulate(spec, grid, arguments, gpu, **{"seed": len(reports)} | options)
            )
        else:
            reports.append(_interpret(spec, grid, arguments))

    with (
        mock.patch.multiple(_launch, stand_in=SimpleNamespace(gpu=gpu, run=run), _plans={}),
        mock.patch.object(hopper, "plan_paged", (hopper if arch else _logits_plan).plan_paged),
    ):
        yield reports
    # Without this, a test could end up comparing the reference with itself.
    assert reports, "no kernel ran"


@contextmanager
def kernel_device(arch=None):
    """The device on which the kernels run meanwhile: the GPU if there is one, else the CPU."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with stand_in(arch):
            yield "cpu"
