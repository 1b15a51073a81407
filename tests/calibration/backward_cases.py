"""The backward kernels of FlashAttention-4 that calibrate the simulator, for SM100 with one CTA.

Run as `python backward_cases.py FOLDER`, this leaves their PTX and IR in the folder.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from dumps import compile_all


class Case(NamedTuple):
    name: str
    queries: int
    keys: int
    dim: int
    dtype: str
    causal: bool = False
    heads: int = 2

    def __str__(self):
        return f"backward-{self.name}"


CASES = [
    Case("causal", 300, 330, 128, "bfloat16", causal=True),
    Case("dim96-fp16", 300, 200, 96, "float16", heads=1),
]


def _compile(case):
    import torch
    from flash_attn.cute import config, interface
    from torch._subclasses.fake_tensor import FakeTensorMode

    # Only the main kernel is wanted; NumPy does the work of the small ones around it.
    interface._bwd_preprocess = interface._bwd_postprocess_convert = lambda *_, **__: None
    interface.select_bwd_config = lambda x: config.select_bwd_config(x._replace(disable_2cta=True))
    with FakeTensorMode():
        q, kv = (
            torch.empty(1, n, case.heads, case.dim, dtype=getattr(torch, case.dtype), device="cuda")
            for n in (case.queries, case.keys)
        )
        lse = torch.empty(1, case.heads, case.queries, device="cuda")
        interface._flash_attn_bwd(q, kv, kv, q, q, lse, causal=case.causal)


if __name__ == "__main__":
    compile_all(CASES, _compile, "sm_100a", Path(sys.argv[1]))
