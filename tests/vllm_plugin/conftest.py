"""These tests need vLLM, and a process of their own: `nox -s engines`."""

from importlib import util

import pytest

if util.find_spec("vllm"):
    from vllm_environment import ON_GPU, set_up

    set_up()
else:
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def own_indexer(monkeypatch):
    """On a CPU, vLLM builds sparse models of generic layers. They stand in for the GPU's own."""
    if not ON_GPU:
        import host_ops

        host_ops.call_the_indexer_as_on_a_gpu(monkeypatch)
