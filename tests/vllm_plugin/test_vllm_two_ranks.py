"""Tensor and decode context parallelism, on two processes. Run as a script, this is one of them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import TOP_K, checkpoint, checkpoint_with_mtp
from generation import ACCEPTED_MTP, engine, our_log, serve_a_mix
from oracle import GAPS, assert_like_transformers
from vllm_environment import ON_GPU, free_ports

from cute_attention.integrations.vllm import mla, sparse

DCP = {"decode_context_parallel_size": 2}
#: Each has a checkpoint, the engine's options, and the gap that is allowed.
CASES = {
    "gqa-dcp": ("one-kv-head", DCP, "float16"),
    "mla-dcp-drafts": (
        "mla",
        DCP | {"cp_kv_cache_interleave_size": 4, "speculative_config": ACCEPTED_MTP},
        "float16",
    ),
    "sparse-tp": ("sparse", {"dtype": "bfloat16", "block_size": 64}, "fp8"),
    "sparse-dcp": ("sparse", DCP | {"dtype": "bfloat16", "block_size": 64}, "fp8"),
}


def run_a_rank(results, *cases):
    mla._MOST_ABSORBED_TOKENS_OF_FEW_HEADS = sparse._MOST_ABSORBED_TOKENS = 8
    served = {}
    for given in cases:
        # A port each, or a rank that is ahead would meet the last engine's store as it closes.
        case, os.environ["MASTER_PORT"], model = given.split(":", 2)
        name, options, _ = CASES[case]
        ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
        with our_log() as log, engine(model, seed=0, **ranks | options) as llm:
            served[case] = serve_a_mix(llm, longest=TOP_K + 30 if name == "sparse" else 100), log
    Path(results).write_bytes(pickle.dumps(served))


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """By each rank. One start of vLLM serves all selected cases."""
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or none")
    folder = tmp_path_factory.mktemp("ranks")
    place = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    tests, given = [x for x in request.session.items if x.module is request.module], []
    for test, port in zip(tests, free_ports(len(tests)), strict=True):
        name, options, _ = CASES[case := test.callspec.params["case"]]
        model = checkpoint_with_mtp(name) if "speculative_config" in options else checkpoint(name)
        given.append(f"{case}:{port}:{model}")
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, folder / rank, *given],
            env=os.environ | place | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert all(rank.wait(timeout=900) == 0 for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [pickle.loads((folder / rank).read_bytes()) for rank in "01"]


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.full] * (x == "sparse-dcp")) for x in CASES]
)
def test_two_ranks(case, served):
    name, _, gap = CASES[case]
    for results, log in (rank[case] for rank in served):
        assert log[0].startswith("CUTE runs")
        assert_like_transformers(checkpoint(name), results, GAPS[gap])


if __name__ == "__main__":
    run_a_rank(*sys.argv[1:])
