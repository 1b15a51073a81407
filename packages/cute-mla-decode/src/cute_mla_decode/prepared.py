"""A planned call that waits only for addresses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cute_core import checks
from cute_core.checks import ALIGN_BYTES
from cute_core.device import Device
from cute_core.launch import launcher
from cute_core.tensors import TensorInfo

from .plan import Plan, plan
from .problem import NAMES, Problem
from .sizes import LATENT


class Prepared(NamedTuple):
    #: Takes the addresses of `Tensors`, 0 for those that are absent, and a stream. The variant's
    #: tensors come before `out`.
    run: Callable[[Sequence[int], int], None]
    workspace_bytes: int


def prepare(problem: Problem, device: Device) -> Prepared:
    """For a problem that includes `out` and has passed `check_shapes`."""
    offsets = (LATENT * problem.tensors.q.element_bytes,) * 2
    return bind(plan(problem, device), device, problem.tensors.workspace, NAMES, offsets)


def bind(
    planned: Plan,
    device: Device,
    given_workspace: TensorInfo | None,
    names: Sequence[str],
    rotary_offsets: Sequence[int],
) -> Prepared:
    """The offsets are those of a query's and a key's rotary part, unless it comes on its own."""
    (attend, combine, workspace), (q_offset, kv_offset) = planned, rotary_offsets
    if given_workspace is not None:
        workspace.check(given_workspace)
    launch, (lse_offset, jobs_offset) = launcher(attend, device, combine), workspace.offsets

    def run(addresses: Sequence[int], stream: int) -> None:
        q, q_rotary, kv, kv_rotary, *others, out, lse, parts = addresses
        if (q | q_rotary | kv | kv_rotary | out | parts) % ALIGN_BYTES:
            for i in (0, 1, 2, 3, -3, -1):
                checks.check_address(names[i], addresses[i])
        if out and out in (q, kv):
            raise ValueError(f"out must not overlap q or {names[2]}, got the same address")
        lses, jobs = parts + lse_offset, parts + jobs_offset
        q_rotary, kv_rotary = q_rotary or q + q_offset, kv_rotary or kv + kv_offset
        launch(
            (parts, lses, parts, lses, out, lse, jobs, q, q_rotary, kv, kv_rotary, *others), stream
        )

    return Prepared(run, workspace.bytes)
