"""A planned call that waits only for addresses."""

from cute_core.runtime import cache
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Call, Source, Step, runs_host_tensors

from .operation import Problem, Tensors
from .plan import plan, specs_of

_NEEDS_WORKSPACE = "be given with page_table, seqstart_k, sink or batch_invariant"
_ALIGNED = ("q", "k", "v", "out")
_APART = [("out", name, "not overlap k or v") for name in ("k", "v")]


def prepare(problem: Problem, device: Device, allocates: bool) -> Call:
    """For a problem that includes `out`. A caller that `allocates` the workspace has none yet."""
    t, width = problem.tensors, specs_of(problem, device)[0].v_dim
    if t.v.shape[-1] <= width:
        return _prepare_part(problem, problem, device, allocates)
    parts = []
    for first in range(0, t.v.shape[-1], width):
        v, out = (
            x._replace(shape=(*x.shape[:-1], min(x.shape[-1] - first, width))) for x in t[2:4]
        )
        part = problem._replace(tensors=t._replace(v=v, out=out), first_channel=first)
        parts.append(_prepare_part(part, problem, device, allocates))
    apart = *_APART, ("out", "q", f"not be q for values wider than {width} on this GPU")
    return parts[0]._replace(steps=[step for part in parts for step in part.steps], apart=apart)


def _prepare_part(problem: Problem, whole: Problem, device: Device, allocates: bool) -> Call:
    t = problem.tensors
    planned = plan(problem, device, allocates or t.workspace is not None, whole)
    attend, combine, workspace, others, wants_counter = planned
    for spec in () if runs_host_tensors() or not attend.grid else others:
        cache.load(spec)  # now, so that new lengths never wait for the compiler
    names = *Tensors._fields[:-2], *problem.variant.names, *Tensors._fields[-2:]
    launches, sources, aligned, size = [attend], [*map(Source, names)], [*_ALIGNED], 0
    if combine is not None and workspace is not None:
        if not allocates:
            expect(t.workspace is not None, "workspace", _NEEDS_WORKSPACE, None)
            workspace.check(t.workspace)
        launches, sources = [attend, combine], [*workspace.sources, *sources]
        aligned, size = [*aligned, "workspace"], workspace.bytes
    skipped = {
        name: problem.first_channel * getattr(t, name).element_bytes for name in ("v", "out")
    }
    sources = [Source(name, skipped.get(name, offset)) for name, offset in sources]
    steps = [Step(launch, sources) for launch in launches]
    return Call(device, steps, aligned, _APART, size, wants_counter)
