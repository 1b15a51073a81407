"""A package's version stands once, in its `__init__.py`. `nox -s installs` checks the wheels'."""

import re
import subprocess
import sys
from importlib import import_module

import pytest

from tools import vendor

PACKAGES = vendor.workspace()


@pytest.mark.parametrize("name", PACKAGES)
def test_the_version_has_one_source(name):
    package = PACKAGES[name]
    assert import_module(package.source.name).__version__ == package.version
    assert "version" in package.project["dynamic"]


@pytest.mark.parametrize("name", PACKAGES)
def test_siblings_are_pinned_to_their_versions(name):
    for requirement in PACKAGES[name].project["dependencies"]:
        if (sibling := re.split(r"[^\w-]", requirement)[0]) in PACKAGES:
            assert requirement == f"{sibling}=={PACKAGES[sibling].version}"


def test_a_vendored_copy_needs_no_metadata_for_its_version(tmp_path):
    vendor.vendor("cute-schedulers", tmp_path, "mine")
    code = "from mine import cute_schedulers; print(cute_schedulers.__version__)"
    command = sys.executable, "-E", "-S", "-c", code  # with nothing that is installed
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.strip() == PACKAGES["cute-schedulers"].version
