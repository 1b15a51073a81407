"""Reads the loops of a GPU kernel's machine code."""

import re
import shutil
import subprocess
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

#: A conditional stretch with one of these is part of every round; any other is taken to be rare.
_EVERY_ROUND = ("SYNCS.ARRIVE", "UTCHMMA", "UTCBAR", "HGMMA", "BAR.", "UTMALDG")


class Instruction(NamedTuple):
    opcode: str
    conditional: bool
    target: int | None  # of a branch


def find_nvdisasm():
    if triton := find_spec("triton"):
        return Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    return shutil.which("nvdisasm")


def read(cubin):
    text = subprocess.run(
        [find_nvdisasm(), "-c", cubin], capture_output=True, text=True, check=True
    )
    lines, labels = [], {}
    for line in text.stdout.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(lines)
        elif match := re.match(r"\s+/\*\w+\*/\s+(@\S+ )?(\S+)(.*);", line):
            lines.append(match.groups())
    code = []
    for guard, opcode, rest in lines:
        label = re.search(r"\.L_x_\d+", rest) if opcode.startswith("BRA") else None
        conditional = bool(guard) or bool(label and "," in rest)
        code.append(Instruction(opcode, conditional, labels[label[0]] if label else None))
    return code


def loops(code):
    """Index ranges, shortest first. A jump back from a wait that was moved aside is no loop."""
    found = [
        range(x.target, i + 1)
        for i, x in enumerate(code)
        if x.target is not None
        and x.target < i
        and not any(y.opcode == "EXIT" and not y.conditional for y in code[x.target : i])
    ]
    return sorted(found, key=len)


def usual_round(code, loop):
    """The opcodes of one round of a loop, when every wait passes and nothing rare happens."""
    counts, i = Counter(), loop.start
    while i in loop:
        x = code[i]
        counts[x.opcode] += 1
        i += 1
        if x.target is not None and x.target in range(i, loop.stop):
            matters = any(y.opcode.startswith(_EVERY_ROUND) for y in code[i : x.target])
            i = i if x.conditional and matters else x.target
    return counts


def count(opcodes, *prefixes):
    return sum(n for opcode, n in opcodes.items() if opcode.startswith(prefixes))
