import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(util.find_spec("cupy") is None, reason="needs cupy-cuda13x")
def test_cupy_drives_the_kernel_without_torch():
    command = [sys.executable, Path(__file__).parents[1] / "examples/with_cupy.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "PyTorch was not imported" in done.stdout, done.stderr
