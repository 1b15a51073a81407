"""Breaks a working kernel in one place at a time, to measure what the simulator catches."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from .device import Report, simulate
from .errors import BadLaunch, SimulationError, Unsupported
from .launch import Launch
from .parse import Instruction, parse
from .tensormap import TensorMap

_DROPPABLE = {
    "wait": r"wait|(bar|barrier)\.sync",
    "arrive": r"(mbarrier|bar|barrier|barrier\.cluster)\.arrive",
    "commit": r"commit",
    "fence": r"fence",
}


@dataclass(frozen=True, eq=False)
class Mutant:
    change: str  # such as "drop wait"
    instruction: Instruction | None  # None for a change of an argument
    launch: Launch

    def __str__(self) -> str:
        return f"{self.change}: {self.instruction}" if self.instruction else self.change


def rewritten(launch: Launch, edits: dict[Instruction, str]) -> Launch:
    """The launch with statements in place of some instructions. Line numbers stay as they are."""
    lines = launch.ptx.split("\n")
    for instruction, statements in edits.items():
        first, count = instruction.line - 1, instruction.text.count("\n") + 1
        text = "\n".join(lines[first : first + count])
        assert f"{instruction.text};" in text
        text = text.replace(f"{instruction.text};", statements.replace("\n", " "), 1)
        lines[first : first + count] = [text] + [""] * (count - 1)
    return dataclasses.replace(launch, ptx="\n".join(lines))


def _flipped(instruction: Instruction, operand: str, kind: str, bits: int) -> str:
    """The instruction, with some bits of the last use of an operand inverted."""
    before, _, after = re.split(rf"(?<=, )({re.escape(operand)})\b(?!.*, \1\b)", instruction.text)
    flip = f"xor.{kind} flipped, {operand}, {bits}"
    return f"{{ .reg .{kind} flipped; {flip}; {before}flipped{after}; }}"


def _edits(instruction: Instruction, previous_mma: Instruction | None) -> Iterator[tuple[str, str]]:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode.startswith(("mbarrier.try_wait.parity", "mbarrier.test_wait.parity")):
        yield "drop wait", f"mov.pred {operands[0]}, 1;"
        yield "change phase", _flipped(instruction, str(operands[2]), "b32", 1)
    elif opcode.startswith(("wgmma.mma_async", "tcgen05.mma")):
        if previous_mma is None:  # the rest of a chain would only repeat the finding
            yield "change swizzle", _flipped(instruction, str(operands[2]), "b64", 3 << 62)
    else:
        for what, pattern in _DROPPABLE.items():
            if re.search(pattern, opcode):
                yield f"drop {what}", ""
                break


def mutants(launch: Launch, healthy: Report) -> Iterator[Mutant]:
    """One for each synchronisation that the healthy run executed, and for each swizzle."""
    previous_mma = None
    for instruction in parse(launch.ptx).instructions:
        if instruction.line in healthy.executed_lines:
            for change, text in _edits(instruction, previous_mma):
                yield Mutant(change, instruction, rewritten(launch, {instruction: text}))
        if ".mma" in instruction.opcode:
            previous_mma = instruction
        elif "commit" in instruction.opcode:
            previous_mma = None
    for number, argument in enumerate(launch.arguments):
        if isinstance(argument, TensorMap) and argument.swizzle:
            arguments = list(launch.arguments)
            arguments[number] = dataclasses.replace(argument, swizzle=0)
            changed = dataclasses.replace(launch, arguments=arguments)
            yield Mutant(f"change swizzle of argument {number}", None, changed)


def verdict(
    mutant: Mutant,
    reset: Callable[[], object],
    check: Callable[[], object],
    *,
    sms: int,
    seeds: range = range(2),
    tolerated: Collection[str] = (),
) -> str | None:
    """How the mutant was caught, or None.

    `check` asserts the result, which `reset` spoils. `tolerated` are the healthy run's warnings.
    """
    for seed in seeds:
        reset()
        try:
            report = simulate(
                mutant.launch, seed=seed, sms=sms, strict=not tolerated, max_iterations=100_000
            )
        except (BadLaunch, Unsupported):
            raise  # the mutation is malformed: that would be no catch
        except SimulationError as error:
            return type(error).__name__
        if set(report.warnings) - set(tolerated):
            return "MissingFence"
        try:
            check()
        except AssertionError:
            return "wrong result"
    return None


def harmless(mutant: Mutant, healthy: Report) -> str | None:
    """Why a mutant runs as well as the kernel, if for a reason that any kernel can have."""
    if mutant.instruction is None:
        return None
    if mutant.change == "drop fence" and mutant.instruction.line in healthy.idle_lines:
        return "in the healthy run, the warp had no access to tensor memory for this fence to order"
    if mutant.change == "drop wait" and mutant.instruction.line in healthy.idle_lines:
        return "in the healthy run, earlier synchronisation had always covered this phase"
    if "mbarrier_init" in mutant.instruction.opcode and math.prod(mutant.launch.cluster) == 1:
        return "without a cluster, the bar.sync that follows publishes the mbarriers too"
    return None


def summary(verdicts: dict[Mutant, str | None], reasons: dict[Mutant, str | None]) -> str:
    counts = Counter(verdict or "survived" for verdict in verdicts.values())
    lines = [f"{len(verdicts)} mutants: {dict(counts.most_common())}"]
    return "\n".join(lines + [f"  {mutant}\n    {reason}" for mutant, reason in reasons.items()])
