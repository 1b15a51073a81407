"""A product of two FP8 types, which none of the third-party kernels has.

The kernel is ours, but it names only types and layouts: CuTe DSL's compiler makes the descriptors.
Run as `python mixed_cases.py FOLDER`, this leaves its PTX and IR in the folder.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from dumps import compile_all

M, N, K = 128, 128, 128


class MixedCase(NamedTuple):
    """A is in tensor memory, and B is MN-major in shared memory."""

    a_kind: str
    b_kind: str

    def __str__(self):
        return f"{self.a_kind}-by-{self.b_kind}"


MIXED_CASES = [MixedCase("e4m3", "e5m2"), MixedCase("e5m2", "e4m3")]


def _compile(case):
    from mixed_kernel import compile_product

    compile_product(case.a_kind, case.b_kind, M, N, K)


if __name__ == "__main__":
    compile_all(MIXED_CASES, _compile, "sm_100a", Path(sys.argv[1]))
