"""Calibration needs third-party wheels and several minutes: `nox -s calibrate`."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from fa4_cases import VERSION
from flashinfer_source import FLASHINFER_VERSION


def _require(wheel, version):
    try:
        installed = metadata.version(wheel)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {wheel}: run `nox -s calibrate`")
    assert installed == version, "the cases and their explanations are for one version"


def _run_script(name, *arguments):
    subprocess.run([sys.executable, Path(__file__).with_name(name), *arguments], check=True)


@pytest.fixture(scope="session")
def flashinfer_wheel():
    _require("flashinfer-python", FLASHINFER_VERSION)


@pytest.fixture(scope="session")
def fa4_kernels(tmp_path_factory):
    """A function from an architecture, and any case names, to a folder of their PTX and IR."""
    _require("flash-attn-4", VERSION)
    folder, compiled = tmp_path_factory.mktemp("fa4"), set()

    def kernels(arch, *names):
        if (arch, names) not in compiled:
            _run_script("fa4_cases.py", arch, folder, *names)
            compiled.add((arch, names))
        return folder

    return kernels


@pytest.fixture(scope="session")
def mla_kernels(tmp_path_factory):
    """The folder with the PTX and IR of the latent attention kernels."""
    _require("flash-attn-4", VERSION)
    _require("flashinfer-python", FLASHINFER_VERSION)
    folder = tmp_path_factory.mktemp("mla")
    _run_script("mla_cases.py", folder)
    return folder


@pytest.fixture(scope="session")
def decode_kernels(tmp_path_factory):
    """The folder with the PTX and IR of the swap-AB decode kernels."""
    _require("flash-attn-4", VERSION)
    _require("flashinfer-python", FLASHINFER_VERSION)
    folder = tmp_path_factory.mktemp("decode")
    _run_script("decode_cases.py", folder)
    return folder


@pytest.fixture
def both_peers():
    _require("flash-attn-4", VERSION)
    _require("flashinfer-python", FLASHINFER_VERSION)


@pytest.fixture(scope="session")
def mixed_kernels(tmp_path_factory):
    """The folder with the PTX of the products of two FP8 types."""
    _require("flash-attn-4", VERSION)
    folder = tmp_path_factory.mktemp("mixed")
    _run_script("mixed_cases.py", folder)
    return folder


@pytest.fixture(scope="session")
def layout_kernels(tmp_path_factory):
    """The folder with the PTX of the copies through tensor memory."""
    folder = tmp_path_factory.mktemp("layouts")
    _run_script("layout_cases.py", folder)
    return folder


@pytest.fixture(scope="session")
def backward_kernels(tmp_path_factory):
    """The folder with the PTX and IR of FlashAttention-4's backward kernels."""
    _require("flash-attn-4", VERSION)
    folder = tmp_path_factory.mktemp("backward")
    _run_script("backward_cases.py", folder)
    return folder
