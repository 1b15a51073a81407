"""The FlashAttention-4 kernels that calibrate the simulator.

Run as `python fa4_cases.py ARCH FOLDER [NAME ...]`, this compiles one architecture's kernels
without a GPU and leaves their PTX and IR in the folder. It is a script because the DSL fixes its
architecture on import.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from dumps import compile_all

VERSION = "4.0.0b43"


class Case(NamedTuple):
    name: str
    arch: str
    queries: tuple[int, ...]  # the length of each request
    keys: tuple[int, ...]
    dim: int = 128
    dtype: str = "bfloat16"
    causal: bool = False
    ragged: bool = False
    ctas: int = 1  # that share an MMA
    page: int | None = None  # a page size that TMA cannot load makes the kernel use cp.async
    heads: int = 2
    group: int = 1  # query heads for each key head; packing them gives tensor maps five axes
    launch_control: bool = False  # where it is not the default

    def __str__(self):
        return f"{self.arch}-{self.name}"

    def shapes(self):
        """The leading axes of Q and of K and V."""
        if self.ragged:
            return (sum(self.queries),), (sum(self.keys),)
        batch, keys = len(self.keys), self.keys[0]
        stored = (batch * keys // self.page, self.page) if self.page else (batch, keys)
        return (batch, self.queries[0]), stored


RAGGED = {"queries": (290, 1, 130), "keys": (420, 200, 130), "ragged": True, "causal": True}
CASES = [
    Case("256x256", "sm_90a", (256,), (256,), heads=1),
    Case("causal", "sm_90a", (200, 200), (530, 530), causal=True),
    Case("ragged", "sm_90a", **RAGGED),
    Case("dim96-fp16", "sm_90a", (200,), (450,), dim=96, dtype="float16"),
    Case("paged", "sm_90a", (130,), (400,), page=16),
    Case("256x256", "sm_100a", (256,), (256,), heads=1),
    Case("causal", "sm_100a", (300, 300), (630, 630), causal=True),
    Case("ragged", "sm_100a", **RAGGED),
    Case("dim96-fp16", "sm_100a", (300,), (450,), dim=96, dtype="float16"),
    Case("paged", "sm_100a", (130,), (400,), page=16),
    Case("causal-e4m3", "sm_100a", (300,), (630,), dtype="float8_e4m3fn", causal=True),
    Case("causal-e5m2", "sm_100a", (300,), (630,), dtype="float8_e5m2", causal=True),
    Case("pair", "sm_100a", (600,), (900,), ctas=2),
    Case("pair-e4m3", "sm_100a", (600,), (400,), dtype="float8_e4m3fn", ctas=2),
    Case("pair-persistent", "sm_100a", (600,), (400,), ctas=2, launch_control=True),
    Case("grouped", "sm_100a", (50, 50), (400, 400), heads=8, group=4),
    Case("pair-grouped", "sm_100a", (200,), (400,), ctas=2, heads=8, group=4),
    Case("pair-causal-fp16", "sm_100a", (300,), (530,), 256, "float16", causal=True, ctas=2),
    Case("pair-ragged", "sm_100a", dim=256, ctas=2, **RAGGED),
]


def _compile(case):
    import torch
    from flash_attn.cute import config, interface
    from torch._subclasses.fake_tensor import FakeTensorMode

    def select(inputs):
        # Two of the schedulers ask the driver for the SM count, so others stand in.
        chosen = config.select_fwd_config(inputs)
        assert chosen.use_2cta_instrs == (case.ctas == 2), chosen
        if case.launch_control:
            return config.with_clc_scheduler(chosen, inputs, True)
        if chosen.is_static_persistent or chosen.use_dynamic_varlen:
            changes = {"is_static_persistent": False, "use_dynamic_varlen": False}
            return config.derive_fwd_config(chosen, inputs, **changes)
        return chosen

    def empty(*shape, dtype=case.dtype):
        return torch.empty(*shape, dtype=getattr(torch, dtype), device="cuda")

    interface.select_fwd_config = select
    with FakeTensorMode():
        queries, keys = case.shapes()
        q = empty(*queries, case.heads, case.dim)
        kv = empty(*keys, case.heads // case.group, case.dim)
        options = {"causal": case.causal, "return_lse": True, "pack_gqa": case.group > 1}
        if case.ragged:
            offsets = empty(len(case.keys) + 1, dtype="int32")
            options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
            options |= {"max_seqlen_q": max(case.queries), "max_seqlen_k": max(case.keys)}
        if case.page:
            options["page_table"] = empty(len(case.keys), case.keys[0] // case.page, dtype="int32")
        interface._flash_attn_fwd(q, kv, kv, **options)


if __name__ == "__main__":
    _, arch, folder, *names = sys.argv
    chosen = [case for case in CASES if case.arch == arch and (case.name in names or not names)]
    compile_all(chosen, _compile, arch, Path(folder))
