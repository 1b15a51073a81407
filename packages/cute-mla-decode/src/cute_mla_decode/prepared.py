"""A planned call that waits only for addresses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cute_core import checks
from cute_core.checks import ALIGN_BYTES
from cute_core.device import Device
from cute_core.launch import launcher

from .plan import plan
from .problem import NAMES, Problem
from .sizes import LATENT


class Prepared(NamedTuple):
    #: Takes the addresses of `Tensors`, 0 for those that are absent, and a stream. The variant's
    #: tensors come before `out`.
    run: Callable[[Sequence[int], int], None]
    workspace_bytes: int


def prepare(problem: Problem, device: Device) -> Prepared:
    """For a problem that includes `out` and has passed `check_shapes`."""
    t, (attend, combine, workspace) = problem.tensors, plan(problem, device)
    if t.workspace is not None:
        workspace.check(t.workspace)
    launch = launcher(attend, device, combine)
    rotary_offset, (lse_offset, jobs_offset) = LATENT * t.q.element_bytes, workspace.offsets

    def run(addresses: Sequence[int], stream: int) -> None:
        q, q_rotary, kv, kv_rotary, *others, out, lse, parts = addresses
        if (q | q_rotary | kv | kv_rotary | out | parts) % ALIGN_BYTES:
            for i in (0, 1, 2, 3, -3, -1):
                checks.check_address(NAMES[i], addresses[i])
        if out and out in (q, kv):
            raise ValueError("out must not overlap q or kv_cache, got the same address")
        lses, jobs = parts + lse_offset, parts + jobs_offset
        q_rotary, kv_rotary = q_rotary or q + rotary_offset, kv_rotary or kv + rotary_offset
        launch(
            (parts, lses, parts, lses, out, lse, jobs, q, q_rotary, kv, kv_rotary, *others), stream
        )

    return Prepared(run, workspace.bytes)
