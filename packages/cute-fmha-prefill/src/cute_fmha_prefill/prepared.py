"""A planned call that waits only for addresses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cute_core import cache
from cute_core.checks import check_address, expect
from cute_core.device import Device
from cute_core.launch import launcher, runs_host_tensors

from .plan import plan, specs_of
from .problem import Problem, check_addresses

_NEEDS_WORKSPACE = "be given with page_table, seqstart_k, sink or batch_invariant"


class Prepared(NamedTuple):
    #: Takes the addresses of `Problem.slots`, 0 for those that are absent, and a stream.
    run: Callable[[Sequence[int], int], None]
    workspace_bytes: int  # 0 for none
    wants_counter: bool


def prepare(problem: Problem, device: Device, allocates: bool) -> Prepared:
    """For a problem that includes `out`. A caller that `allocates` the workspace has none yet."""
    t, width = problem.tensors, specs_of(problem, device)[0].v_dim
    if t.v.shape[-1] <= width:
        return _prepare_part(problem, problem, device, allocates)
    parts = {}
    for first in range(0, t.v.shape[-1], width):
        v, out = (
            x._replace(shape=(*x.shape[:-1], min(x.shape[-1] - first, width))) for x in t[2:4]
        )
        part = problem._replace(tensors=t._replace(v=v, out=out), first_channel=first)
        parts[first] = _prepare_part(part, problem, device, allocates)

    def run(addresses: Sequence[int], stream: int) -> None:
        q, k, v, out, *rest = addresses
        expect(out != q or not q, "out", f"not be q for values wider than {width} on this GPU", "q")
        for first, part in parts.items():
            own = v + first * t.v.element_bytes, out + first * t.out.element_bytes
            part.run((q, k, *own, *rest), stream)

    return parts[0]._replace(run=run)


def _prepare_part(problem: Problem, whole: Problem, device: Device, allocates: bool) -> Prepared:
    given = problem.tensors.workspace
    planned = plan(problem, device, allocates or given is not None, whole)
    attend, combine, workspace, others, wants_counter = planned
    for spec in () if runs_host_tensors() or not attend.grid else others:
        cache.load(spec)  # now, so that new lengths never wait for the compiler
    if combine is None or workspace is None:
        launch_alone = launcher(attend, device)

        def run_alone(addresses: Sequence[int], stream: int) -> None:
            check_addresses(addresses)
            launch_alone(tuple(addresses), stream)

        return Prepared(run_alone, 0, wants_counter)
    if not allocates:
        expect(given is not None, "workspace", _NEEDS_WORKSPACE, None)
        workspace.check(given)
    launch, (lse_offset, jobs_offset) = launcher(attend, device, combine), workspace.offsets

    def run(addresses: Sequence[int], stream: int) -> None:
        check_addresses(addresses)
        if (parts := addresses[-1]) & 15:
            check_address("workspace", parts)
        lses, jobs = parts + lse_offset, parts + jobs_offset
        launch((parts, lses, parts, lses, addresses[3], addresses[4], jobs, *addresses), stream)

    return Prepared(run, workspace.bytes, wants_counter)
