import re
import subprocess
import sys

import pytest
import torch

import cute_attention
import cute_core
import cute_mla_decode
from cute_attention._cli.main import main
from cute_attention.integrations._tables import any_mask
from cute_core.attention.combine.spec import Combine
from cute_core.runtime import cache
from cute_fmha_prefill import backward_kernel_specs, kernel_specs
from cute_fmha_prefill.forward.spec import kernel_spec


def output(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def test_info(capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    text = output(capsys, "info")
    assert re.search(r"^torch +\d", text, re.MULTILINE)
    assert "no-such-cc was not found" in text
    assert str(cache.folder()) in text


@pytest.mark.full
def test_precompile_list_and_clear(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_KERNEL_CACHE", str(tmp_path))
    shape = "--head-dim", "40/24", "--dtype", "fp16", "--arch", "sm_90a", "--jobs", "1"
    assert "Compiled 14 kernels" in output(capsys, "precompile", *shape)
    assert all(
        cache.contains(kernel_spec("sm_90a", "float16", 64, 64, ragged=r)) for r in (False, True)
    )
    assert (
        cute_attention.precompile(head_dims=[64], dtypes=[torch.float16], architectures=["sm_90a"])
        == 0
    )
    assert output(capsys, "cache", "list").count("FmhaForward-sm_90a") == 8
    assert "Removed 14 kernels" in output(capsys, "cache", "clear")
    assert "0 kernels" in output(capsys, "cache")


def test_precompile_latent_and_merge_kernels(capsys, monkeypatch):
    asked = []
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: asked.extend(specs))
    output(capsys, "precompile", "--mla", "fp8", "--merge", "fp32", "--arch", "sm_90a")
    latent = cute_mla_decode.kernel_specs("sm_90a", dtype="float8_e4m3fn")
    assert set(asked) == {*latent, Combine("sm_90a", "float32", "float32")}


def test_precompile_fp8_and_variants(capsys, monkeypatch):
    asked = []
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: asked.extend(specs))
    choices = "--dtype", "bf16", "fp8", "--kv-dtype", "e5m2", "--variant", "none", "sigmoid"
    output(capsys, "precompile", *choices, "--arch", "sm_90a")
    configs = [spec.config for spec in asked if not isinstance(spec, Combine)]
    kinds = {(x.dtype, x.kv_dtype, x.replaces_softmax) for x in configs}
    pairs = ("bfloat16",) * 2, ("bfloat16", "float8_e5m2"), ("float8_e4m3fn",) * 2
    assert kinds == {(*pair, weighs) for pair in pairs for weighs in (False, True)}


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("sm_90", "sm_90a"),
        ("90", "sm_90a"),
        ("9.0", "sm_90a"),
        ("9.0a", "sm_90a"),
        ("10.0", "sm_100a"),
    ],
)
def test_precompile_takes_an_architectures_usual_names(capsys, monkeypatch, name, arch):
    asked = []
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: asked.extend(specs))
    output(capsys, "precompile", "--arch", name)
    assert asked == kernel_specs(arch, dtype="bfloat16", head_dim=128)


def test_precompile_masks_in_the_queries_dtype(capsys, monkeypatch):
    asked = []
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: asked.extend(specs))
    output(capsys, "precompile", "--variant", "mask", "--dtype", "fp16", "--arch", "90")
    mask = any_mask(torch.float16)
    assert asked == kernel_specs("sm_90a", dtype="float16", head_dim=128, variant=mask)


def test_precompile_backward(capsys, monkeypatch):
    asked = []
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: asked.extend(specs))
    output(capsys, "precompile", "--backward", "--head-dim", "192/128", "--arch", "sm_90a")
    shape = {"dtype": "bfloat16", "head_dim": 192, "value_dim": 128}
    assert asked == [*kernel_specs("sm_90a", **shape), *backward_kernel_specs("sm_90a", **shape)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--arch", "sm_80"],
            "no kernel for sm_80; the architectures are sm_90a (H100, H200), sm_100a",
        ),
        (["--head-dim", "100"], "multiple of 8"),
    ],
)
def test_precompile_refuses_in_one_line(capsys, arguments, message):
    assert main(["precompile", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_demo_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    text = output(capsys, "demo")
    assert text.startswith("No GPU was found")
    assert [float(error) < 1e-5 for error in re.findall(r"error (\S+)", text)] == [True] * 3
    assert "sm_100a, latent decode" in text
    assert "sm_90a, dim 128, dense" in text


@pytest.mark.gpu
def test_demo_on_a_gpu(capsys):
    errors = re.findall(r" (\d\.\de-\d\d) ", output(capsys, "demo"))
    assert [float(error) < 5e-3 for error in errors] == [True] * 3


def test_importing_starts_nothing():
    script = """
import os, sys, torch
before = dict(os.environ), torch.get_rng_state().tolist()
import cute_attention
assert before == (dict(os.environ), torch.get_rng_state().tolist())
assert not torch.cuda.is_initialized()
assert not {"cutlass", "torch._dynamo", "tvm_ffi"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
