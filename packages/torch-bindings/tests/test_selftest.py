import sys
from itertools import product

import pytest
import torch

import cute_mla_decode
from cute_attention._cli import selftest_attention, worker
from cute_attention._cli.main import main
from cute_attention._cli.selftest import SelftestError, cases, verdicts
from cute_attention._cli.selftest_attention import BF16, Paged, Prefill, Step
from cute_attention._cli.selftest_latent import Latent, Merge, Sparse
from cute_attention._precompile import merge_specs
from cute_attention._runtime.describe import describe
from cute_attention.reference._attention import result_dtype
from cute_core.attention.variants.binding import bind
from cute_core.runtime.architectures import FIRST_OF_FAMILY
from cute_core.runtime.gpus import Device
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill import kernel_specs
from cute_fmha_prefill.decode import FmhaDecode
from cute_fmha_prefill.forward.plan import plan
from cute_fmha_prefill.operation import Attention

H100 = Device(0, "H100", "sm_90a", 132, 50 << 20)
B200 = Device(0, "B200", "sm_100a", 148, 126 << 20)
# The worker's module is run by its path, as importing the package would take seconds.
WORKER = f"""
import os, runpy, time
print("noise from a library", end="")
def answer(case):
    print("more noise")
    if case == 1:
        time.sleep(60)
    if case == 3:
        os._exit(7)
    if case == 4:
        raise KeyError("bad")
    return f"ok {{case}}"
runpy.run_path({worker.__file__!r})["serve"](answer)
"""


def test_goes_on_after_a_hang_a_crash_and_an_error_with_the_other_kinds_first(capfd):
    chosen = [0, 1, 2, 3.0, 4.0, "5"]
    assert list(verdicts([sys.executable, "-c", WORKER], chosen, [2] * 6)) == [
        (0, "ok 0"),
        (1, "HANG: no answer in 2 s"),
        (3.0, "CRASH: exit status 7"),
        ("5", "ok 5"),
        (2, "ok 2"),
        (4.0, "ERROR: KeyError('bad')"),
    ]
    assert "line 7 in answer" in capfd.readouterr().err  # where it hung


def test_gives_up_on_a_worker_that_cannot_start():
    with pytest.raises(SelftestError, match=r"did not start \(CRASH: exit status 3\)"):
        list(verdicts([sys.executable, "-c", "raise SystemExit(3)"], [0, 1], [2, 2]))


@pytest.mark.parametrize("arch", FIRST_OF_FAMILY.values())
def test_cases_reach_every_kernel_but_for_rare_fp8_ones(arch):
    prefill = {
        spec
        for dtype in ("bfloat16", "float16")
        for dim in range(8, 265, 8)
        for value_dim in range(8, 257, 8)
        for spec in kernel_specs(arch, dtype=dtype, head_dim=dim, value_dim=value_dim)
    }
    dtypes = "bfloat16", "float16", "float8_e4m3fn"
    latent = {spec for dtype in dtypes for spec in cute_mla_decode.kernel_specs(arch, dtype=dtype)}
    for dtype, packed in product(dtypes[:2], (False, True)):
        latent |= set(cute_mla_decode.sparse_kernel_specs(arch, dtype=dtype, packed=packed))
    merges = set(merge_specs(arch, ["bfloat16", "float16", "float32"]))
    reached = {spec for case in cases(arch, quick=False) for spec in case.specs(arch)}
    assert reached >= prefill | latent | merges
    assert reached >= set(kernel_specs(arch, dtype=dtypes[2], head_dim=256))
    assert reached >= set(kernel_specs(arch, dtype=dtypes[0], kv_dtype=dtypes[2], head_dim=128))


@pytest.mark.parametrize("device", [H100, B200], ids=lambda x: x.name)
def test_attention_cases_run_the_kernels_that_they_name(monkeypatch, device):
    def planned(q, k, v, return_lse, out=None, variant=None, **options):
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=result_dtype(q.dtype))
        options["lse"] = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
        options["variant"] = bind(variant, None)[0]
        call = describe(Attention(q=q, k=k, v=v, out=out, **options)).replace(
            counter=TensorInfo.contiguous((1,), "int32"),
            workspace=TensorInfo.contiguous((1 << 30,), "uint8"),
        )
        made = plan(call, device)
        # Else the worker would compile them one by one, and might be taken to hang.
        assert precompiled.issuperset(made.others)
        return list(dict.fromkeys(x.spec for x in made.launches))

    chosen = cases(device.arch, quick=True)
    precompiled = {spec for case in chosen for spec in case.specs(device.arch)}
    monkeypatch.setattr(selftest_attention, "attention", planned)
    monkeypatch.setattr(selftest_attention.reference, "attention", lambda *_, **__: None)
    monkeypatch.setattr(selftest_attention, "judge", lambda specs, *_: specs)
    for case in chosen:
        if type(case) is Paged and case.long_chunk:
            assert type(case.verdict("meta")[0]) is FmhaDecode
        elif type(case) in (Prefill, Step, Paged):
            assert case.verdict("meta") == case.specs(device.arch), str(case)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (Prefill(BF16, (128, 128), True, True, large_tile_m=False), "attention"),
        (Prefill(BF16, (128, 128), True, True, large_tile_m=False, has_lse=False), "attention"),
        (Paged(BF16, (128, 128), 64), "attention"),
        (Step(BF16, (128, 128), 8), "attention"),
        (Latent(BF16, 16, 64), "mla_decode"),
        (Sparse(BF16, 16, True), "sparse_mla"),
        (Merge(torch.float32, BF16), "merge_states"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.one_arch
def test_verdict_tells_right_from_wrong(target, monkeypatch, case, name):
    module = sys.modules[type(case).__module__]
    right = getattr(module, name)
    assert case.verdict(target.torch_device, tokens=20).startswith("ok")
    monkeypatch.setattr(module, name, lambda x, *a, **k: right(1.05 * x, *a, **k))
    assert case.verdict(target.torch_device, tokens=20).startswith("WRONG")


def test_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["selftest"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu(target, capsys):
    assert main(["selftest", "--quick"]) == 0
    count = len(cases(target.arch, quick=True))
    assert capsys.readouterr().out.endswith(f"{count} passed, 0 failed\n")
