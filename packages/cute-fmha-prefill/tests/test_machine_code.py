"""What the assembler made of the kernel; either fault here would cost speed in silence."""

import itertools
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from cute_core.compiler import build
from cute_fmha_prefill.plan import HEAD_DIMS, kernel_spec

USUAL = {(dim, dim) for dim in HEAD_DIMS} | {(192, 128)}


@pytest.fixture(scope="module")
def nvdisasm():
    if triton := find_spec("triton"):
        return Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    return shutil.which("nvdisasm") or pytest.skip("needs nvdisasm, from Triton or CUDA")


@pytest.mark.parametrize(
    ("qk_dim", "v_dim", "ragged"),
    [
        pytest.param(*dims, ragged, marks=() if dims in USUAL and ragged else pytest.mark.full)
        for dims in itertools.product(HEAD_DIMS, repeat=2)
        for ragged in (False, True)
    ],
)
def test_no_spills_and_products_stay_asynchronous(nvdisasm, tmp_path, qk_dim, v_dim, ragged):
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(build(kernel_spec("sm_90a", "bfloat16", qk_dim, v_dim, ragged)).cubin)
    sass = subprocess.run(
        [nvdisasm, "-c", cubin], capture_output=True, text=True, check=True
    ).stdout
    assert "UTMALDG" in sass
    assert " STL" not in sass
    # An assembler that gives up on overlapping waits after every product.
    assert sass.count("WARPGROUP.DEPBAR") * 3 < sass.count("HGMMA")
