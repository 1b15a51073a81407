"""Registration, the choice of a class for each layer, the warm-up and the log."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from checkpoints import checkpoint
from generation import engine, generate, our_log, prompts_of
from oracle import GAPS, assert_like_transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.determinism import batch_invariant
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.mla.indexer import KpoolTailBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm_environment import ON_GPU

import cute_attention_plugins
from cute_attention import reference
from cute_attention.integrations._warm_up import WarmUp
from cute_attention.integrations.vllm import indexer, selection, sparse, start_up
from support.idle_gpu import idle_gpu

without_a_gpu = pytest.mark.skipif(ON_GPU, reason="plans for host tensors")

_NEW_PROCESS = """
import pickle, sys
from importlib import metadata
from vllm.platforms import current_platform
import vllm.v1.attention.backends.registry

metadata.version = lambda name: "9.9.0"
member = pickle.loads(sys.stdin.buffer.read())
assert member.name == "CUTE" and "cute_attention" not in sys.modules
assert "get_attn_backend_cls" not in vars(current_platform)
member.get_class()
"""


def test_a_spawned_process_of_an_unchecked_release():
    """It unpickles the name before any plug-in is loaded. Only using the name is an error."""
    load_general_plugins()
    cute_attention_plugins.register_vllm()  # vLLM may call it twice
    done = subprocess.run(
        [sys.executable, "-c", _NEW_PROCESS],
        input=pickle.dumps(AttentionBackendEnum.CUTE),
        env=os.environ | {"CUTE_ANY_ENGINE_VERSION": "0"},
        capture_output=True,
    )
    errors = done.stderr.decode()
    assert "RuntimeError: The attention backend CUTE cannot be used" in errors, errors
    assert "this is 9.9.0" in errors


def test_without_the_flag_nothing_is_ours():
    with our_log() as log, engine(checkpoint("gqa"), attention_backend=None) as llm:
        config = llm.llm_engine.vllm_config
        layers = config.compilation_config.static_forward_context.values()
        names = {layer.get_attn_backend().get_name() for layer in layers}
    assert log == [] and names and "CUTE" not in names
    assert config.attention_config.mla_prefill_backend is None


def test_a_layer_without_a_kernel_is_left_to_vllm():
    with our_log() as log, engine(checkpoint("odd-head-dim")) as llm:
        results = generate(llm, prompts_of(5), steps=2)
    (line,) = log
    assert line.startswith("CUTE leaves 2 layers to ") and "36" in line
    assert_like_transformers(checkpoint("odd-head-dim"), results, GAPS["float16"])


GQA = AttentionSelectorConfig(128, torch.bfloat16, "auto", block_size=None)
MLA = GQA._replace(head_size=576, use_mla=True)
SPARSE = MLA._replace(use_sparse=True)
CHOICES = [
    (GQA._replace(head_size=512, kv_cache_dtype="fp8", has_sink=True), "GqaBackend"),
    (MLA._replace(use_dcp=True), "MlaBackend"),
    (SPARSE._replace(kv_cache_dtype="fp8_ds_mla"), "SparseBackend"),
    (SPARSE._replace(head_size=512, kv_cache_dtype="fp8"), "SparseBackend"),
    (GQA._replace(dtype=torch.float32), "dtype must be bfloat16 or float16"),
    (GQA._replace(kv_cache_dtype="float16"), "must have the model's dtype"),
    (GQA._replace(kv_cache_dtype="nvfp4"), "kv_cache_dtype not supported"),
    (GQA._replace(block_size=8), "block_size not supported"),
    (GQA._replace(use_mm_prefix=True), "GqaBackend"),
    (GQA._replace(use_mm_prefix=True, use_dcp=True), "images take neither"),
    (GQA._replace(attn_type="encoder_only"), "encoder_only"),
    (GQA._replace(use_dcp=True, has_sliding_window=True), "takes no window"),
    (MLA._replace(head_size=192), "320 wide, got 192"),
    (MLA._replace(dtype=torch.float16, kv_cache_dtype="fp8"), "the output is bfloat16"),
    (MLA._replace(has_sliding_window=True), "sliding window"),
    (MLA._replace(use_pcp=True), "PCP"),
    (SPARSE._replace(head_size=320, kv_cache_dtype="fp8"), "512 wide, got 320"),
    (SPARSE._replace(use_batch_invariant=True), "top-k"),
]


@pytest.fixture(scope="module")
def vllm_config():
    return EngineArgs(checkpoint("sparse"), skip_tokenizer_init=True).create_engine_config()


@without_a_gpu
@pytest.mark.parametrize(("layer", "expected"), CHOICES, ids=[text for _, text in CHOICES])
def test_each_layer_gets_a_class_or_a_reason(layer, expected, vllm_config, monkeypatch):
    monkeypatch.setattr(selection, "left_to_vllm", left := {})
    with set_current_vllm_config(vllm_config), idle_gpu("sm_90a"):
        path = selection.choose(lambda backend, **layer: "theirs", layer)
    assert path.endswith(expected) if expected.endswith("Backend") else expected in left[path]


@without_a_gpu
@pytest.mark.parametrize(
    ("name", "arch", "options"),
    [
        ("window-and-cap", "sm_90a", {"kv_cache_dtype": "fp8"}),
        ("gqa", "sm_100a", {}),
        ("mla", "sm_90a", {}),
        ("sparse", "sm_90a", {"block_size": 64}),
    ],
    ids=str,
)
def test_no_request_needs_another_kernel(name, arch, options, own_indexer):
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 600, "max_num_seqs": 8}

    with (
        idle_gpu(arch) as loaded,
        engine(checkpoint(name), dtype="bfloat16", **sizes | {"block_size": None} | options) as llm,
    ):
        ready = set(loaded)
        generate(llm, prompts_of(1400), steps=2)
        generate(llm, prompts_of(3, 20, 2, 1400, 9, 40, seed=1), steps=3)
    assert ready and loaded == ready


@without_a_gpu
@pytest.mark.parametrize("name", ["gqa", "mla"])
def test_batch_invariance_reaches_every_call(name, monkeypatch):
    """The kernels' own tests hold their bits. On a CPU the rest of a model is not invariant."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(batch_invariant, "init_batch_invariance", lambda: None)  # CUDA's operators
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 600}
    with idle_gpu("sm_90a") as loaded, engine(checkpoint(name), **sizes) as llm:
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())  # it has no metadata
        generate(llm, prompts_of(3, 700), steps=2)
    folds = {x for x in loaded if type(x).__name__ == "FoldPartials"}
    assert folds and all(x.config.invariant for x in loaded - folds)


@without_a_gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8_ds_mla"])
def test_a_sparse_layer_without_a_rotary_part(cache_dtype, vllm_config, monkeypatch):
    """As in GLM-5.3-Flash, whose other layers need a GPU. Its packed rows keep their 656 bytes."""
    monkeypatch.setattr(sparse.SparseImpl.__base__, "__init__", lambda x, **y: vars(x).update(y))
    sizes = {"head_size": 512, "kv_lora_rank": 512, "qk_rope_head_dim": 0}
    with set_current_vllm_config(vllm_config):
        impl = sparse.SparseImpl(kv_cache_dtype=cache_dtype, scale=0.05, **sizes)
    impl.need_to_return_lse_for_decode = False
    q, keys = torch.randn(2, 3, 512).bfloat16(), torch.randn(32, 512).to(torch.float8_e4m3fn)
    cache = keys.bfloat16()
    if cache_dtype != "auto":
        fields = keys, torch.ones(32, 4), torch.full((32, 64), torch.nan).bfloat16()
        cache = torch.cat([x.view(torch.uint8) for x in fields], dim=1)
    slots, counts = torch.randint(32, (2, 8)).int(), torch.tensor([8, 5]).int()
    out, _ = impl._forward_mqa_kernel(
        (q, q[..., :0]),
        cache.view(2, 16, -1),
        slots,
        counts,
        layer=None,
        block_size=16,
        is_decode=True,
    )
    wanted = reference.sparse_mla(q, keys.bfloat16(), slots, topk_length=counts, scale=0.05)
    assert torch.equal(out, wanted) and impl.supports_dense_mha_prefill == (cache_dtype == "auto")


@without_a_gpu
def test_an_indexer_of_pooled_keys_needs_no_other_kernel(vllm_config, monkeypatch):
    """As in GLM-5.3-Flash: vLLM pads the heads to 32, and a page may hold 32 pools."""
    monkeypatch.setattr(indexer, "rebind", lambda name, function: None)
    model = SimpleNamespace(index_n_heads=8, index_head_dim=128, index_kpool=16)
    monkeypatch.setattr(vllm_config.model_config, "hf_text_config", model)
    with idle_gpu("sm_90a") as loaded:
        indexer.take_over(vllm_config, calls := WarmUp("cpu"), page_sizes=[64])
        ready = set(loaded)
        for page_size in (32, 64):
            calls.indexer_logits(heads=32, dim=128, page_size=page_size)
    assert loaded == ready


def test_the_cache_of_unpooled_keys_is_not_reported_as_a_layer(monkeypatch):
    tail = type("Tail", (), {"get_attn_backend": lambda self: KpoolTailBackend})()
    monkeypatch.setattr(start_up, "get_layers_from_vllm_config", lambda *_: {"tail": tail})
    with our_log() as log:
        start_up.prepare(None)
    assert log == []
