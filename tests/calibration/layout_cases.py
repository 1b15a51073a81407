"""Copies through tensor memory, in the shapes that none of the third-party kernels has.

Run as `python layout_cases.py FOLDER`, this leaves their PTX and IR in the folder.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from dumps import compile_all

ROWS, COLUMNS = 128, 64


class LayoutCase(NamedTuple):
    """The shapes of `tcgen05.st` and `tcgen05.ld`. Other runs have checked 32x32b."""

    store: str
    load: str

    def __str__(self):
        return f"{self.store}-to-{self.load}"


LAYOUT_CASES = [LayoutCase("16x128b", "32x32b"), LayoutCase("32x32b", "16x256b")]


def _compile(case):
    from layout_kernel import compile_copy

    compile_copy(*case, ROWS, COLUMNS)


if __name__ == "__main__":
    compile_all(LAYOUT_CASES, _compile, "sm_100a", Path(sys.argv[1]))
