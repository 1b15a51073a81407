"""The peers' own Python accepts the calls that the benchmark makes of them on Blackwell."""

import json
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.batch import Batch
from benchmarks.peers import cudnn
from benchmarks.serving_shapes import LLAMA, MLA, OSS_W128
from support.fake_gpu import fake_gpu

#: For each peer: its module, and what it has no kernel for.
PEERS = {
    "fa4": ("flash_attn", {"wide/d512-4k fa4"}),
    "fi-trtllm": ("flashinfer", {"held-out-mla/b163-2095-q3-h96 fi-trtllm"}),
}


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_accepts_every_case_that_it_has_a_kernel_for(peer):
    module, unsupported = PEERS[peer]
    if not find_spec(module):
        pytest.skip(f"needs {module}: run `nox -s calibrate`")
    command = [sys.executable, Path(__file__).with_name("peer_calls.py"), peer]
    outcomes = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert len(outcomes) > 250
    assert {call for call, outcome in outcomes.items() if outcome != "ok"} == unsupported


class ValidatedError(Exception):
    pass


@pytest.mark.parametrize("dsl", [False, True])
@pytest.mark.parametrize(
    "shape",
    [LLAMA.of([1, 40], [70, 60]), OSS_W128.of([1], [300]), MLA.of([2], [100])],
    ids=["mixed", "window-sink", "latent"],
)
def test_cudnns_graph_is_valid(monkeypatch, shape, dsl):
    """Only a GPU can go on to say whether it has a plan for it."""

    def validate(graph, _):
        graph.validate()
        raise ValidatedError

    frontend = pytest.importorskip("cudnn", reason="needs cudnn: run `nox -s calibrate`")
    monkeypatch.setattr(frontend, "pygraph", partial(frontend.pygraph, sm_version=100))
    monkeypatch.setattr(cudnn, "_handle", lambda: None)
    monkeypatch.setattr(cudnn, "_build", validate)
    with fake_gpu(monkeypatch), pytest.raises(ValidatedError):
        cudnn.paged(Batch(shape), dsl)
