"""A server precompiles, then forks its workers."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, torch, cute_attention, triton_paged_metadata
from cute_core.runtime.gpus import architectures_present

assert cute_attention.precompile(head_dims=[], merge_dtypes=[torch.bfloat16], jobs=1) > 0
triton_paged_metadata.precompile(architectures_present()[0])
if not os.fork():
    os._exit(0 if torch.ones(2, device="cuda").sum().item() == 2 else 1)
assert os.wait()[1] == 0
"""


@pytest.mark.gpu
def test_a_child_can_use_cuda_after_precompile(tmp_path):
    variables = {"CUTE_KERNEL_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | variables, check=True)
