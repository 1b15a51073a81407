"""A planned call that waits only for addresses."""

from collections.abc import Sequence
from typing import Any

from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Call, Source, Step

from ..sizes import LATENT
from .operation import NAMES, Problem
from .plan import Plan, plan


def prepare(problem: Problem, device: Device) -> Call:
    """For a problem that includes `out` and has passed `check_shapes`."""
    offsets = (LATENT * problem.tensors.q.element_bytes,) * 2
    inputs = *NAMES[:-3], *problem.variant.names
    return call_of(plan(problem, device), device, problem.tensors, inputs, offsets)


def call_of(
    planned: Plan, device: Device, t: Any, inputs: Sequence[str], rotary_offsets: Sequence[int]
) -> Call:
    """The offsets are those of a query's and a key's rotary part, unless it comes on its own."""
    attend, combine, workspace = planned
    if t.workspace is not None:
        workspace.check(t.workspace)
    sources = [Source(name) for name in inputs]
    for i, offset in zip((1, 3), rotary_offsets, strict=True):
        if t[i] is None:
            sources[i] = Source(inputs[i - 1], offset)
    steps = [Step(launch, (*workspace.sources, *sources)) for launch in (attend, combine)]
    apart = [("out", name, f"not overlap q or {inputs[2]}") for name in (inputs[0], inputs[2])]
    return Call(device, steps, (*inputs[:4], "out", "workspace"), apart, workspace.bytes)
