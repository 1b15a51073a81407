"""Adds to a kernel every tcgen05 wait and fence that the PTX manual could ask for."""

from ptxsim.mutation import rewritten
from ptxsim.parse import parse

TCGEN05_OMISSIONS = {
    "tcgen05.wait::ld",
    "tcgen05.fence::before_thread_sync",
    "tcgen05.fence::after_thread_sync",
}
_BEFORE, _AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"


def with_tcgen05_fences(launch):
    edits = {}
    for instruction in parse(launch.ptx).instructions:
        opcode, text = instruction.opcode, f"{instruction.text};"
        if opcode.startswith(("tcgen05.ld", "tcgen05.st")):
            operation = opcode.split(".")[1]
            edits[instruction] = (
                f"{_AFTER} {text} tcgen05.wait::{operation}.sync.aligned; {_BEFORE}"
            )
        elif opcode.startswith("tcgen05.mma"):
            edits[instruction] = f"{_AFTER} {text}"
    return rewritten(launch, edits)
