"""Chooses where kernels run, and which part of the matrix does."""

import pytest

from cute_core.device import device_count, get_device
from cute_core.roles import LIMITS
from support.target import Target

pytest.register_assert_rewrite("support.attention")

GPU = get_device(0) if device_count() and get_device(0).arch in LIMITS else None


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the full kernel matrix too")


def pytest_report_header():
    return f"kernels run on: {GPU.name if GPU else 'nothing, as there is no GPU'}"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    for item in items:
        if GPU is None and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=[GPU.arch if GPU else "sm_90a"])
def target(request):
    """Where this test's kernels run."""
    if GPU is None:
        pytest.skip("needs a GPU")
    return Target(GPU, is_gpu=True)
