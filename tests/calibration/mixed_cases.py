"""A product of two FP8 types, which none of the third-party kernels has.

The kernels are ours, but they name only types and layouts. CuTe DSL's compiler makes the
descriptors, or for the weight-stationary instruction, which it lacks, FlashAttention-4 does.
Run as `python mixed_cases.py FOLDER`, this leaves its PTX and IR in the folder.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from dumps import compile_all

N, K = 128, 128


class MixedCase(NamedTuple):
    """B is MN-major in shared memory. An A of 128 rows is in tensor memory."""

    a_kind: str
    b_kind: str
    rows: int = 128

    def __str__(self):
        return f"{self.a_kind}-by-{self.b_kind}-{self.rows}"


MIXED_CASES = [MixedCase("e4m3", "e5m2"), MixedCase("e5m2", "e4m3"), MixedCase("e5m2", "e4m3", 64)]


def _compile(case):
    from mixed_kernel import compile_product

    compile_product(case.a_kind, case.b_kind, case.rows, N, K)


if __name__ == "__main__":
    compile_all(MIXED_CASES, _compile, "sm_100a", Path(sys.argv[1]))
