"""A planned call that waits only for addresses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cute_core import cache
from cute_core.checks import check_address, expect
from cute_core.device import Device
from cute_core.launch import launcher, runs_host_tensors

from .plan import plan
from .problem import Problem, check_addresses

_NEEDS_WORKSPACE = "be given with page_table, seqstart_k, sink or batch_invariant"


class Prepared(NamedTuple):
    #: Takes the addresses of `Tensors`, 0 for those that are absent, and a stream.
    run: Callable[[Sequence[int], int], None]
    workspace_bytes: int  # 0 for none
    wants_counter: bool


def prepare(problem: Problem, device: Device, allocates: bool) -> Prepared:
    """For a problem that includes `out`. A caller that `allocates` the workspace has none yet."""
    given = problem.tensors.workspace
    planned = plan(problem, device, has_workspace=allocates or given is not None)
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
