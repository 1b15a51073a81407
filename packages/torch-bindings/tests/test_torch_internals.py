"""PyTorch's private names are used in one module, and the library works without them."""

import re
import subprocess
import sys
from pathlib import Path

import cute_attention

WITHOUT_THEM = """
import pkgutil, torch
def gone(name):
    raise AttributeError(name)
pkgutil.resolve_name, usual = gone, pkgutil.resolve_name
from cute_attention import attention, reference
from cute_attention._runtime import torch_internals
pkgutil.resolve_name = usual
assert torch_internals.TensorGuards is None and not torch_internals.TRACED_TYPES
device = "cuda" if torch.cuda.is_available() else "cpu"
q, k = (torch.randn(2, n, 2, 64, device=device).bfloat16() for n in (1, 700))
for _ in range(3):
    torch.testing.assert_close(attention(q, k, k), reference.attention(q, k, k), atol=1e-2, rtol=0)
"""


def test_private_names_stand_in_one_module():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _")
    files = Path(cute_attention.__file__).parent.rglob("*.py")
    assert [x.name for x in files if private.search(x.read_text())] == ["torch_internals.py"]


def test_the_library_works_without_them():
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], check=True)
