"""TFLOPS by head dim and mask, through the DLPack interface: fp16, 2 x 8192 tokens, 16 heads."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.bare import gpu_or_exit, microseconds
from cute_fmha_prefill import attention

BATCH, TOKENS, HEADS = 2, 8192, 16
DIMS = [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
#: Name: the options, and the scores of one head.
MASKS: dict[str, tuple[dict[str, Any], int]] = {
    "full": ({}, TOKENS**2),
    "causal": ({"causal": True}, TOKENS * (TOKENS + 1) // 2),
    "window of 1024": ({"window": (1023, 0)}, 1024 * TOKENS - 1024 * 1023 // 2),
}


def main() -> None:
    gpu = gpu_or_exit()
    noise = np.random.default_rng(0).normal(size=1_000_003).astype(np.float16)
    counter = gpu.array(np.zeros(1, np.int32))
    print(f"| Head dims, TFLOPS | {' | '.join(MASKS)} |\n|---|---:|---:|---:|")
    for qk_dim, v_dim in DIMS:
        q, k, v, out = (
            gpu.array(np.resize(noise[shift:], (BATCH, TOKENS, HEADS, dim)))
            for shift, dim in enumerate((qk_dim, qk_dim, v_dim, v_dim))
        )
        cells = []
        for options, scores in MASKS.values():
            call = partial(attention, q, k, v, out=out, counter=counter, **options)
            cells.append(
                f"{2 * BATCH * HEADS * scores * (qk_dim + v_dim) / microseconds(call) / 1e6:.0f}"
            )
        print(f"| {qk_dim}, {v_dim} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
