"""SGLang's own attention test kit, with the plug-in under its backends."""

from dataclasses import replace
from unittest import TestCase, mock

import pytest
import torch
from sglang.srt.layers.attention import flashinfer_mla_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.test.kits.attention_unittest.attention_methods import (
    dense_attention,
    dsa_attention,
    dsv4_attention,
    mla_attention,
)
from sglang.test.kits.attention_unittest.runner_modes import (
    cuda_graph_decode_runner as graphs,
)
from sglang.test.kits.attention_unittest.runner_modes import (
    speculative_target_verify_runner as drafts,
)
from sglang_environment import DEVICE

from cute_attention.integrations.sglang import flash_attention, start_up

ON = {"device": DEVICE}
GQA = {"head_dim": 64, "hidden_size": 256, **ON}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "hidden_size": 256, **ON}


class Kit(TestCase):
    """What the kit's functions take as their test case."""

    tree_width = 0

    def skipTest(self, reason):
        raise RuntimeError(f"the kit would skip this: {reason}")


@pytest.fixture
def kit(monkeypatch):
    """The kit builds backends without a runner's start, so the plug-in's part of it is added."""
    case = Kit()

    def as_eagle(plan):
        def plan_for_eagle(batch):
            batch.spec_algorithm = SpeculativeAlgorithm.EAGLE
            plan(batch)

        return plan_for_eagle

    def with_plug_in(create):
        def build(runner):
            runner.model, runner.spec_algorithm = torch.nn.Module(), SpeculativeAlgorithm.NONE
            runner.model_config.is_local_attention_model = False  # the kit sets it for windows
            start_up.prepare(runner)
            backend = create(runner)
            if case.tree_width:  # the kit tells only its reference
                backend.topk = case.tree_width
                backend.init_forward_metadata = as_eagle(backend.init_forward_metadata)
            return backend

        return build

    for name in ("fa3", "fa4", "flashmla", "dsa", "dsv4"):
        monkeypatch.setitem(ATTENTION_BACKENDS, name, with_plug_in(ATTENTION_BACKENDS[name]))
    with torch.no_grad():
        yield case


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.backend}-{case.name}")


def decode_case(cases):
    return next(case for case in cases if case.forward_mode.is_decode())


def verify_case(cases):
    lengths = {"prefix_lens": (4, 7), "extend_lens": (3, 3)}
    return replace(
        decode_case(cases), forward_mode=ForwardMode.TARGET_VERIFY, page_size=1, **lengths
    )


def gqa_cases(backend):
    return [
        *dense_attention.make_dense_cases(backend),
        *dense_attention.make_swa_no_prefix_input_config_cases(backend),
        *dense_attention.make_swa_prefix_input_config_cases(backend),
    ]


MLA_CASES = [*mla_attention.make_mla_cases("fa3"), *mla_attention.make_mla_cases("fa4")]
SPARSE_CASES = dsa_attention.make_dsa_sparse_cases("dsa")
V4_CASES = [
    case
    for case in dsv4_attention.make_dsv4_cases("dsv4")
    if case.name in ("dsv4_swa_extend_nonzero_attn_sink", "dsv4_swa_decode_within_window")
]


@each(gqa_cases("fa3") + gqa_cases("fa4"))
def test_gqa(kit, case):
    dense_attention.run_dense_attention_case(kit, case, **GQA)


@each(MLA_CASES)
def test_mla(kit, case):
    mla_attention.run_mla_attention_case(kit, case, **MLA)


@each(MLA_CASES[:3])
def test_mla_of_rank_256(kit, case):
    mla_attention.run_mla_attention_case(kit, case, **MLA | {"kv_lora_rank": 256})


@each(MLA_CASES[:3])
def test_mla_without_a_rotary_part(kit, case):
    mla_attention.run_mla_attention_case(kit, case, **MLA | {"qk_rope_head_dim": 0})


@pytest.fixture
def flashmla_case(monkeypatch):
    """That backend's prefill is FlashInfer's, and its pages have 64 keys."""
    for name in ("BatchMLAPagedAttentionWrapper", "BatchPrefillWithRaggedKVCacheWrapper"):
        monkeypatch.setattr(flashinfer_mla_backend, name, mock.Mock(), raising=False)
    if DEVICE == "cpu":  # FlashInfer's plans are pinned, which needs a driver
        zeros = torch.zeros
        monkeypatch.setattr(torch, "zeros", lambda *a, pin_memory=False, **k: zeros(*a, **k))
    return replace(
        decode_case(MLA_CASES), backend="flashmla", page_size=64, prefix_lens=(5, 63, 70)
    )


def test_flashmla_decodes(kit, flashmla_case):
    mla_attention.run_mla_attention_case(kit, flashmla_case, max_context_len=128, **MLA)


def test_flashmla_verifies_drafts(kit, flashmla_case):
    case = replace(verify_case([flashmla_case]), page_size=64)
    drafts.run_mla_eagle_verify_case(kit, case, topk=1, **MLA)


@pytest.mark.gpu
def test_flashmla_in_a_graph(kit, flashmla_case):
    graphs.run_mla_cuda_graph_decode_case(kit, flashmla_case, max_context_len=128, **MLA)


@each(V4_CASES)
def test_deepseek_v4s_window(kit, case):
    """The kit's cases with a compressed cache need nvcc."""
    dsv4_attention.run_dsv4_attention_case(kit, case, **ON)


@each(SPARSE_CASES)
def test_sparse_with_blackwells_default(kit, case):
    kernels = {"dsa_prefill_backend": "trtllm", "dsa_decode_backend": "trtllm"}
    dsa_attention.run_dsa_sparse_attention_case(kit, case, **kernels, **ON)


@each(SPARSE_CASES)
@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_sparse(kit, case, cache):
    """With the kernels that SGLang chooses on Hopper."""
    options = {"fp8_kv_cache": True} if cache == "fp8" else {"dsa_decode_backend": "fa3"}
    dsa_attention.run_dsa_sparse_attention_case(kit, case, **options, **ON)


@each(dsa_attention.make_dsa_dense_fallback_cases("dsa"))
def test_short_prompts_of_a_sparse_model(kit, case):
    flash_attention.take_over(deterministic=False)  # the kit's model has no real latent width here
    dsa_attention.run_dsa_attention_case(kit, case, head_dim=128, **ON)


@pytest.mark.gpu
def test_gqa_in_a_graph(kit):
    graphs.run_dense_cuda_graph_decode_case(kit, decode_case(gqa_cases("fa3")), **GQA)


@pytest.mark.gpu
def test_mla_in_a_graph(kit):
    graphs.run_mla_cuda_graph_decode_case(kit, decode_case(MLA_CASES), **MLA)


@pytest.mark.gpu
def test_sparse_in_a_graph(kit):
    graphs.run_dsa_sparse_cuda_graph_decode_case(kit, decode_case(SPARSE_CASES), **ON)


@pytest.mark.gpu
def test_deepseek_v4s_window_in_a_graph(kit):
    graphs.run_dsv4_cuda_graph_decode_case(kit, decode_case(V4_CASES), **ON)


@pytest.mark.gpu  # SGLang expands its lengths only there
def test_sparse_verifies_drafts(kit):
    case = replace(verify_case(SPARSE_CASES), page_size=64, prefix_lens=(128, 190))
    dsa_attention.run_dsa_sparse_speculative_forward_mode_case(kit, case, **ON)


@pytest.mark.parametrize("width", [1, 2])
def test_gqa_verifies_a_tree_of_drafts(kit, width):
    kit.tree_width = width
    drafts.run_dense_spec_verify_case(kit, verify_case(gqa_cases("fa3")), topk=width, **GQA)


@pytest.mark.parametrize("width", [1, 2])
def test_mla_verifies_a_tree_of_drafts(kit, width):
    kit.tree_width = width
    drafts.run_mla_eagle_verify_case(kit, verify_case(MLA_CASES), topk=width, **MLA)


@pytest.mark.skipif(DEVICE == "cuda", reason="the kit captures nothing: it tests only metadata")
def test_drafts_are_verified_from_a_graphs_buffers(kit):
    """The kit writes a prefix again without shuffling its pages, so that must fit one."""
    gqa, mla = (replace(verify_case(x), page_size=16) for x in (gqa_cases("fa3"), MLA_CASES))
    drafts.run_dense_spec_verify_cuda_graph_case(kit, gqa, topk=1, **GQA)
    drafts.run_mla_eagle_verify_cuda_graph_case(kit, mla, topk=1, **MLA)
