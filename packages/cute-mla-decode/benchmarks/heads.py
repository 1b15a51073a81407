"""Time by heads and page size, through the DLPack interface: fp16, 64 requests of 8192 keys."""

from functools import partial

import numpy as np

from benchmarks.bare import gpu_or_exit, microseconds
from cute_mla_decode import mla_decode, workspace_bytes

BATCH, KEYS = 64, 8192
HEADS, PAGES = (8, 16, 20, 32, 64, 128), (1, 16, 64, 256)


def main() -> None:
    gpu, rng = gpu_or_exit(), np.random.default_rng(0)
    noise = rng.normal(size=1_000_003).astype(np.float16)
    workspace = gpu.array(np.zeros(workspace_bytes(batch=BATCH, heads=max(HEADS)), np.uint8))
    lengths = gpu.array(np.full(BATCH, KEYS, np.int32))
    print(f"| Page size, µs | {' | '.join(f'{n} heads' for n in HEADS)} |")
    print("|---|" + "---:|" * len(HEADS))
    for page in PAGES:
        cache = gpu.array(np.resize(noise, (BATCH * KEYS // page, page, 576)))
        table = gpu.array(rng.permutation(BATCH * KEYS // page).astype(np.int32).reshape(BATCH, -1))
        cells = []
        for heads in HEADS:
            q, out = (gpu.array(np.resize(noise[1:], (BATCH, 1, heads, n))) for n in (576, 512))
            call = partial(mla_decode, q, cache, table, lengths, out=out, workspace=workspace)
            cells.append(f"{microseconds(call):.0f}")
        print(f"| {page} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
