"""Starts the plug-in on a runner that has only attention layers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor import model_runner
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang_environment import DEVICE

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
SPARSE = SimpleNamespace(index_topk=2048, index_n_heads=64, index_head_dim=128)
without_a_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="plans for host tensors")


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class BackendsAreBuilt(Exception):
    pass


def layer(heads, kv_heads, dim, **options):
    return RadixAttention(heads, dim, dim**-0.5, kv_heads, layer_id=0, **options)


def start(backend, layers, *, latent=None, arguments=None, **attributes):
    """Runs `ModelRunner.init_attention_backends` up to SGLang's own first step."""
    runner = model_runner.ModelRunner.__new__(model_runner.ModelRunner)
    vars(runner).update(
        model=torch.nn.ModuleList(layers),
        model_config=SimpleNamespace(hf_text_config=SPARSE, **latent or {}),
        use_mla_backend=latent is not None,
        device=DEVICE,
        dtype=BF16,
        kv_cache_dtype=BF16,
        page_size=1,
        spec_algorithm=SpeculativeAlgorithm.NONE,
        spec_aux_config=mock.Mock(),
        is_draft_worker=False,
        draft_attention_backend=None,
    )
    vars(runner).update(attributes)
    first_step = mock.Mock(side_effect=BackendsAreBuilt)
    with (
        get_context().override_server_args(attention_backend=backend, **arguments or {}),
        mock.patch.object(model_runner, "configure_aux_hidden_state_capture", first_step),
        pytest.raises(BackendsAreBuilt),
    ):
        runner.init_attention_backends()


def start_sparse(decode="tilelang", **arguments):
    arguments |= {"dsa_prefill_backend": "flashmla_sparse", "dsa_decode_backend": decode}
    layers = [layer(16, 1, 576, v_head_dim=512), layer(16, 16, 192, v_head_dim=128)]
    start("dsa", layers, latent=LATENT, page_size=64, arguments=arguments)


def start_deepseek_v4(window, compressed, *indexers, **arguments):
    pool = SimpleNamespace(
        get_swa_key_layout=lambda: window,
        get_extra_key_layout=lambda layer: compressed,
        layer_mapping=[SimpleNamespace(compress_ratio=4)],
    )
    start("dsv4", [layer(16, 1, 512), *indexers], token_to_kv_pool=pool, arguments=arguments)
