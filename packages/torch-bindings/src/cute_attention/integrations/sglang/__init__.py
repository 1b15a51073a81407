"""Our kernels under SGLang's own attention backends. SGLang finds this by an entry point.

Its models keep lists of backend names, so a new name would be refused. Instead the backends stay,
with their graphs, tree drafts and context parallelism, and hooks replace the kernels they call.

flash_attention   the backends `fa3` and `fa4`, and all other callers of FlashAttention
flash_mla         the backends `flashmla` and `dsa`, and the indexer's logits
deepseek_v4       the backend `dsv4`
top_k             the indexer's top-k, in `dsa` and `dsv4`
start_up          which of those a model gets, the warm-up, and the log
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_platform

from .. import _limits
from . import start_up

__all__ = ["register_hooks"]


def register_hooks() -> None:
    """A hook imports its target's module, so the others wait for a process that has a model."""
    HookRegistry.register(
        "sglang.srt.arg_groups.model_override_base.get_default_attn_backend",
        _default_backend,
        HookType.AFTER,
    )
    HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends",
        start_up.prepare,
        HookType.BEFORE,
    )


def _default_backend(stock: str, server_args: Any, use_mla_backend: bool, model_config: Any) -> str:
    """Without `--attention-backend`, one that can run on our kernels."""
    if model_config.is_encoder_decoder:  # SGLang has graphs for these on one backend only
        return stock
    if use_mla_backend and _limits.why_not_latent(
        model_config.kv_lora_rank, model_config.qk_rope_head_dim
    ):
        return stock
    platform = get_platform()
    return "fa3" if platform.is_sm90 else "fa4" if platform.is_sm100 else stock
