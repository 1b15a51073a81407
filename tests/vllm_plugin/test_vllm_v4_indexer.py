"""The indexer of DeepSeek-V4 and V4.1: vLLM's own cache layer, builder and op, on our logits.

One step has two requests that decode, one of them without a compressed key, and two that prefill.
"""

import os
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import host_ops
import pytest
import torch
from generation import our_log
from real_shapes import MODELS
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.utils import deep_gemm
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as builders
from vllm_environment import ON_GPU

from benchmarks.engines.random_model import NO_WARM_UPS, options_for
from cute_attention import reference
from cute_attention.integrations.vllm import deepseek_v4, indexer, start_up
from support.idle_gpu import idle_gpu

pytestmark = pytest.mark.skipif(ON_GPU, reason="there the whole model runs")

FP8 = torch.float8_e4m3fn
HEADS, DIM, TOP_K, MOST_TOKENS = 64, 128, 8, 512
LENGTHS, QUERIES = (301, 1, 290, 7), (1, 1, 5, 7)
RUNS = "CUTE runs the indexer's logits. Its top-k stays vLLM's."
#: The model, how many tokens make a key, and how many keys a page.
V4, V41 = ("deepseek_v4", 4, 64), ("deepseek_v41", 2, 32)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Step:
    def __init__(self, monkeypatch, config, model, ratio, page):
        torch.manual_seed(0)
        self.config, self.ratio, self.patch = config, ratio, monkeypatch
        config.cache_config.block_size = page * ratio
        cache_type = import_module(f"vllm.models.{model}.attention").DeepseekV4IndexerCache
        self.cache = cache_type(DIM + 4, torch.uint8, "keys", config.cache_config, ratio)
        self.lists = torch.zeros(sum(QUERIES), TOP_K, dtype=torch.int32)
        self.op = stock.SparseAttnIndexer(
            self.cache, DIM, "ue8m0", TOP_K, DIM, MOST_TOKENS // ratio, 4 * MOST_TOKENS, self.lists,
            skip_k_cache_insert=True, compress_ratio=ratio,
        )  # fmt: skip
        module = import_module(f"vllm.models.{model}.nvidia.flashmla")
        for name in deepseek_v4.FUNCTIONS:  # so that they are put back
            monkeypatch.setattr(module, name, getattr(module, name))
        self.layer = layer = object.__new__(module.DeepseekV4FlashMLAAttention)
        torch.nn.Module.__init__(layer)
        vars(layer).update(
            n_local_heads=16, compress_ratio=ratio, kv_mxfp8=False, kv_cache_dtype="fp8_ds_mla"
        )
        layer.indexer = torch.nn.ModuleDict({"k_cache": self.cache, "indexer_op": self.op})
        config.compilation_config.static_forward_context["layer"] = layer
        self._fill_cache(page)

    def _fill_cache(self, page):
        """A page lies among other layers' pages. Small integers make every logit exact."""
        width = MOST_TOKENS // self.ratio
        self.keys = torch.randint(-2, 3, (len(LENGTHS), width, DIM)).float()
        self.keys[..., 0] = 7  # which becomes e4m3's largest value
        self.table = torch.randperm(len(LENGTHS) * width // page).view(len(LENGTHS), -1).int()
        pool = torch.full((self.table.numel(), 40 * 576), 0xFF, dtype=torch.uint8)
        pages = pool[:, 576 : 576 + page * (DIM + 4)].unflatten(1, (1, page, DIM + 4))
        self.cache.bind_kv_cache(pages)
        slots = (self.table[..., None] * page + torch.arange(page)).flatten()
        scales = "mxfp8" if deep_gemm.mqa_logits_use_mx_scales() else "ue8m0"
        keys = self.keys.flatten(0, 1)
        host_ops.indexer_k_quant_and_cache(keys, self.cache.kv_cache, slots, DIM, scales)

    def start(self):
        """Returns the log's lines about the indexer."""
        with our_log() as log:
            start_up.prepare(self.config)
        return [line for line in log if "indexer" in line]

    def run(self):
        tokens, offsets = sum(QUERIES), ints([0, *QUERIES]).cumsum(0).int()
        builder = self.cache.get_attn_backend().get_builder_cls()(
            self.cache.get_kv_cache_config(self.config).spec, ["keys"], self.config,
            torch.device("cpu"), block_table_width=self.table.shape[1],
        )  # fmt: skip
        batch = CommonAttentionMetadata(
            offsets, offsets, ints(LENGTHS), len(LENGTHS), tokens, max(QUERIES), max(LENGTHS),
            self.table, torch.zeros(tokens, dtype=torch.int64),
            seq_lens_cpu_upper_bound=ints(LENGTHS),
        )  # fmt: skip
        context = SimpleNamespace(attn_metadata={"keys": builder.build(0, batch)})
        self.patch.setattr(stock, "get_forward_context", lambda: context)
        q = torch.randint(-2, 3, (tokens, HEADS, DIM)).to(FP8)
        weights = torch.randint(-3, 4, (tokens, HEADS)).float()
        self.op.forward_cuda(torch.empty(tokens, 1), q, None, weights)
        return q, weights

    def check(self):
        q, weights = self.run()
        requests = torch.arange(len(QUERIES)).repeat_interleave(ints(QUERIES))
        seen = [torch.arange(n - m, n) + 1 for n, m in zip(LENGTHS, QUERIES, strict=True)]
        logits = (weights[:, None] @ (q.float() @ self.keys[requests].mT).relu())[:, 0]
        lengths = (torch.cat(seen) // self.ratio).int()
        wanted = reference.topk_indices(logits.to(self.op.logits_dtype), lengths, TOP_K)
        assert torch.equal(self.lists, wanted)


@pytest.fixture
def make_step(monkeypatch):
    def rebind(name, function):
        stack.callback(indexer.rebind, name, getattr(deep_gemm, name))
        indexer.rebind(name, function)

    def make(kind, arch="sm_90a", **attention):
        for name in indexer.FUNCTIONS:  # so that they are put back
            rebind(name, getattr(deep_gemm, name))
        if arch == "sm_100a":  # UE8M0 scales, bf16 weights and logits, and a row for each token
            rebind("mqa_logits_use_mx_scales", lambda: True)
            monkeypatch.setattr(builders, "_supports_varlen_paged_mqa_logits", lambda: True)
        config = EngineArgs(
            **options_for(MODELS["deepseek-v4"]), max_model_len=MOST_TOKENS, max_num_seqs=4,
            max_num_batched_tokens=64, enforce_eager=True, kernel_config=NO_WARM_UPS,
            attention_config=attention,
        ).create_engine_config()  # fmt: skip
        stack.enter_context(set_current_vllm_config(config))
        return Step(monkeypatch, config, *kind)

    host_ops.install()
    buffers = SimpleNamespace(
        get_simultaneous=lambda *kinds: [torch.zeros(x, dtype=dtype) for x, dtype in kinds]
    )
    monkeypatch.setattr(stock, "current_workspace_manager", lambda: buffers)
    sizes = staticmethod(lambda: [64])  # Hopper's
    monkeypatch.setattr(
        builders.DeepseekV41IndexerBackend, "get_supported_kernel_block_sizes", sizes
    )
    with mock.patch.dict(os.environ), ExitStack() as stack:  # the model sets vLLM's variables
        yield make


@pytest.mark.parametrize(("kind", "arch"), [(V4, "sm_90a"), (V4, "sm_100a"), (V41, "sm_90a")])
def test_a_step_chooses_the_best_keys(kind, arch, make_step):
    step = make_step(kind, arch)
    assert step.op.logits_dtype == (torch.bfloat16 if arch == "sm_100a" else torch.float32)
    assert step.start() == [RUNS]
    step.check()


@pytest.mark.parametrize("kind", [V4, V41])
def test_no_step_needs_another_kernel(kind, make_step):
    step = make_step(kind)
    with idle_gpu("sm_90a") as loaded:
        step.start()
        ready = set(loaded)
        step.run()
    assert loaded == ready


def test_what_is_left_to_vllm_is_logged(make_step):
    step, theirs = make_step(V41), deep_gemm.fp8_fp4_mqa_logits
    step.config.attention_config.indexer_kv_dtype = "mxfp4"
    assert step.start() == [
        "CUTE leaves the indexer to DeepGEMM: indexer_kv_dtype must be fp8, got mxfp4."
    ]
    assert stock.fp8_fp4_mqa_logits is theirs

    step.config.attention_config.indexer_kv_dtype = "auto"
    candidates = import_module("vllm.models.deepseek_v41.nvidia.ops.candidate_indexer")
    step.op.__class__ = candidates.CandidateIndexer
    assert step.start()[1].startswith("CUTE leaves the indexer of 1 layer to vLLM")
