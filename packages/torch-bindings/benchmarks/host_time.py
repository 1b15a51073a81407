"""Host time of an eager call, and of a process's first call on a warm kernel cache."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from cute_attention import attention, mla_decode, sparse_mla

CALLS = 200  # few enough that the launch queue never fills
FIRST_CALL = """
import time, torch
start = time.perf_counter()
x = torch.empty(1, 128, 8, 128, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
context = time.perf_counter()
import cute_attention
cute_attention.attention(x, x, x, causal=True)
torch.cuda.synchronize()
end = time.perf_counter()
print(f"First call: {end - start:.2f} s after `import torch`, "
      f"of which PyTorch's CUDA context takes {context - start:.2f} s.")
"""


def microseconds(calls: list[Callable[[], object]]) -> float:
    """Median over batches of calls that only enqueue."""
    spans = []
    for first in range(0, len(calls), CALLS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls[first : first + CALLS]:
            call()
        spans.append(time.perf_counter() - start)
    return 1e6 * median(spans) / CALLS


def main() -> None:
    if not torch.cuda.is_available():
        print("No GPU was found: skipped.")
        return
    q, k = (torch.randn(4096, heads, 128, device="cuda", dtype=torch.bfloat16) for heads in (32, 8))
    starts = torch.tensor([0, 100, 1024], device="cuda", dtype=torch.int32)
    dense = q[None, :128], k[None, :128], k[None, :128]
    lengths: dict[str, Any] = {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "seqused_k": starts.diff(),
    }
    ragged = partial(attention, q[:1024], k, k, causal=True, **lengths)
    latent = q.new_zeros(2, 1, 16, 576), q.new_zeros(8, 64, 576), starts.new_zeros(2, 4), starts[:2]
    pages, paging = k.view(-1, 64, 8, 128), {"page_table": latent[2], "seqused_k": starts[:2]}
    heads_first: Any = [x.transpose(1, 2) for x in dense]
    sdpa: Any = scaled_dot_product_attention
    repeated: dict[str, Callable[[], object]] = {
        "dense": partial(attention, *dense, causal=True),
        "ragged, with `out=`": partial(ragged, out=torch.empty_like(q[:1024])),
        "ragged, with the LSE": partial(ragged, return_lse=True),
        "paged, with `out=`": partial(
            attention, q[:2, None], pages, pages, out=q[2:4, None], **paging
        ),
        "`mla_decode`": partial(mla_decode, *latent),
        "`mla_decode`, with `out=`": partial(mla_decode, *latent, out=q.new_zeros(2, 1, 16, 512)),
        "`sparse_mla`": partial(sparse_mla, *latent[:2], starts.new_zeros(2, 1, 256)),
        "PyTorch's SDPA": lambda: sdpa(*heads_first, is_causal=True, enable_gqa=True),
    }
    print(f"{torch.cuda.get_device_name()}\n| Call | In inference mode, µs | Outside it |")
    print("|---|---:|---:|")
    for name, call in repeated.items():
        with torch.inference_mode():
            inside = microseconds([call] * 9 * CALLS)
        print(f"| {name} | {inside:.1f} | {microseconds([call] * 9 * CALLS):.1f} |")
    keys = (k[None, :length] for length in range(129, 129 + 9 * CALLS))
    steps, requests = range(9 * CALLS), [starts, torch.cat([starts[:1], starts])]
    new_shapes: dict[str, list[Any]] = {
        "a growing cache": [partial(attention, dense[0][:, :1], x, x, causal=True) for x in keys],
        "ragged prefill": [
            partial(attention, q[:n], k[:n], k[:n], causal=True, cu_seqlens_q=x, cu_seqlens_k=x)
            for n, x in ((1024 + 7 * i % 1801, requests[i % 2]) for i in steps)
        ],
        "`mla_decode`": [
            partial(mla_decode, *latent[:2], starts.new_zeros(2, 5 + i), starts[:2]) for i in steps
        ],
    }
    for name, calls in new_shapes.items():
        print(f"| A new shape each time: {name} | | {microseconds(calls):.1f} |")
    print(flush=True)
    subprocess.run([sys.executable, "-c", FIRST_CALL], check=True)


if __name__ == "__main__":
    main()
