"""Instructions for one key block in the main loops of the Blackwell kernels. Needs no GPU.

A round is the usual one: every wait passes, the block needs no mask, and nothing is rescaled.
"""

import tempfile
from collections import Counter
from pathlib import Path

from cute_core.runtime.compiler import build
from cute_mla_decode.kernel.sm100 import MlaSm100
from cute_mla_decode.sizes import FP8
from support import sass

_MMAS = "UTCHMMA", "UTCQMMA"


def main_loops(cubin: Path) -> tuple[Counter[str], Counter[str], Counter[str]]:
    """The shortest loops of the softmax, the score products and the output products."""
    code = sass.read(cubin)
    rounds = [sass.usual_round(code, loop) for loop in sass.loops(code)]
    softmax = next(one for one in rounds if sass.count(one, "MUFU.EX2") >= 32)
    products: dict[int, Counter[str]] = {}
    for one in rounds:
        products.setdefault(sass.count(one, *_MMAS), one)
    output, scores = sorted(products)[-2:]
    return softmax, products[scores], products[output]


def main() -> None:
    if not sass.find_nvdisasm():
        print("Triton's or CUDA's nvdisasm was not found: skipped.")
        return
    print("| Kernel | Softmax warp | of which exp | Scores warp | MMAs | Output warp | MMAs |")
    print(f"|---|{'---:|' * 6}")
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("bfloat16", FP8):
            for rows in (64, 128):
                spec = MlaSm100.choose(dtype, rows, gathers=False)
                (cubin := Path(folder, "kernel.cubin")).write_bytes(build(spec).cubin)
                units = zip(main_loops(cubin), (("MUFU",), _MMAS, _MMAS), strict=True)
                cells = [f"{loop.total()} | {sass.count(loop, *unit)}" for loop, unit in units]
                print(f"| {dtype}, {rows} rows | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
