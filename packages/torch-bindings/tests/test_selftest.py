import sys

import pytest
import torch

from cute_attention import _selftest
from cute_attention._cli import main
from cute_attention._selftest import Case, SelftestError, cases, supervise, verdict
from cute_fmha_prefill import ARCHITECTURES, kernel_specs
from cute_fmha_prefill.plan import kernel_spec

WORKER = """
import os, sys, time
print("selftest: ready", flush=True)
for case in range(int(sys.argv[1]), 6):
    print("noise from a library")
    if case == 1:
        time.sleep(60)
    if case == 3:
        os._exit(7)
    print("selftest: " + ("ERROR: bad" if case == 4 else f"ok {case}"), flush=True)
"""


def test_goes_on_after_a_hang_a_crash_and_an_error():
    assert list(supervise([sys.executable, "-c", WORKER], 6, timeout=2)) == [
        "ok 0",
        "HANG: no answer in 2 s",
        "ok 2",
        "CRASH: exit status 7",
        "ERROR: bad",
        "ok 5",
    ]


def test_gives_up_on_a_worker_that_cannot_start():
    with pytest.raises(SelftestError, match=r"did not start \(CRASH: exit status 3\)"):
        list(supervise([sys.executable, "-c", "raise SystemExit(3)"], 2, timeout=2))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_cases_reach_every_kernel(arch):
    reached = {
        kernel_spec(arch, str(c.dtype).removeprefix("torch."), *c.dims, c.ragged, c.masked)
        for c in cases(quick=False)
    }
    assert reached == {
        spec
        for dtype in ("bfloat16", "float16")
        for dim in range(8, 257, 8)
        for value_dim in range(8, 257, 8)
        for spec in kernel_specs(arch, dtype=dtype, head_dim=dim, value_dim=value_dim)
    }


def test_verdict_tells_right_from_wrong(target, monkeypatch):
    case, attention = Case(torch.bfloat16, (128, 128), True, True), _selftest.attention
    assert verdict(case, target.torch_device, tokens=20).startswith("ok")
    monkeypatch.setattr(_selftest, "attention", lambda *a, **k: attention(*a, scale=0.09, **k))
    assert verdict(case, target.torch_device, tokens=20).startswith("WRONG")


def test_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["selftest"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    assert main(["selftest", "--quick"]) == 0
    assert capsys.readouterr().out.endswith("24 passed, 0 failed\n")
