"""Makes the benchmark's Blackwell calls of a real peer, up to where it would compile or launch.

    python peer_calls.py fa4|fi-trtllm [PREFIX ...]

The tensors are fake, so every case has its real size. It prints, as JSON, each call's outcome.
"""

import json
import os
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

sys.path += [str(folder) for folder in Path(__file__).parents[1:3]]
SMS = 148


def fa4(monkeypatch):
    """Its autotuner's probe notes the kernels that a call needs, and compiles none."""
    os.environ.update(
        FLASH_ATTENTION_ARCH="sm_100", FLASH_ATTENTION_NUM_SMS=str(SMS), CUTE_DSL_ARCH="sm_100a"
    )
    monkeypatch.setattr(FakeTensor, "is_cuda", True, raising=False)
    kernels = set()
    import_module("flash_attn.cute.interface")._compile_misses.set(kernels)
    return kernels


def flashinfer(monkeypatch):
    """Its launcher, which needs nvcc and a download, gives way to one that notes its calls."""
    launches = set()

    def launcher(name):
        return lambda *_: launches.add(name)

    names = "paged_attention_decode", "paged_attention_context", "ragged_attention"
    built = SimpleNamespace(**{f"trtllm_{name}": launcher(name) for name in names})
    stand_ins = {
        "get_trtllm_gen_fmha_module": lambda: built,
        "get_device_sm_count": lambda _: SMS,
        "get_compute_capability": lambda _: (10, 0),
        "device_support_pdl": lambda _: True,
    }
    import_module("flashinfer.mla")
    for module in [x for name, x in sys.modules.items() if name.startswith("flashinfer")]:
        for name in stand_ins.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, stand_ins[name])
    return launches


def outcome(make, ours, kernels):
    kernels.clear()
    try:
        result = make()()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    fits = result.numel() == ours.numel() and result.dtype == ours.dtype
    return "ok" if fits and kernels else f"{len(kernels)} kernels gave {result}, not {ours}"


def main(peer, *prefixes):
    from benchmarks import peers
    from benchmarks.cases import CASES
    from support.fake_gpu import fake_gpu

    monkeypatch, outcomes = pytest.MonkeyPatch(), {}
    kernels = {"fa4": fa4, "fi-trtllm": flashinfer}[peer](monkeypatch)
    with fake_gpu(monkeypatch) as gpu, FakeTensorMode():
        gpu.properties.major = 10
        for name in filter(lambda name: name.startswith(prefixes or ""), CASES):
            if any(
                word in name for word in ("train", "indexer", "topk", "step/", "ceiling", "mask")
            ):
                continue
            case = CASES[name]()
            run = partial(outcome, ours=case.ours(), kernels=kernels)
            for setting in peers.with_settings([peer]) & case.peers.keys():
                outcomes[f"{name} {setting}"] = run(case.peers[setting])
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FLASHINFER_NO_DOWNLOAD="1", FLASHINFER_WORKSPACE_BASE=folder)
        main(*sys.argv[1:])
