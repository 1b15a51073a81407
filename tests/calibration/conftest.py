"""Calibration needs the flash-attn-4 wheel and several minutes: `nox -s calibrate`."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from fa4_cases import VERSION


@pytest.fixture(scope="session")
def fa4_kernels(tmp_path_factory):
    """A function from an architecture to the folder with its kernels' PTX and IR."""
    try:
        installed = metadata.version("flash-attn-4")
    except metadata.PackageNotFoundError:
        pytest.skip("needs flash-attn-4: run `nox -s calibrate`")
    assert installed == VERSION, "the cases and the explained mutants are for one version"
    folder, compiled = tmp_path_factory.mktemp("fa4"), set()

    def kernels(arch):
        if arch not in compiled:
            script = Path(__file__).with_name("fa4_cases.py")
            subprocess.run([sys.executable, script, arch, folder], check=True)
            compiled.add(arch)
        return folder

    return kernels
