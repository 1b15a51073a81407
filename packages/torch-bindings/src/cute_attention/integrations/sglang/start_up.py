"""Before a runner builds its attention backends: sets the hooks, loads all kernels, and logs."""

import time
from collections import Counter
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_exec

from cute_core import SoftCap

from .. import _limits
from .._warm_up import FP8, WarmUp
from . import deepseek_v4, flash_attention, flash_mla, top_k
from .hooks import info_once, warn_once

_OUR_BACKENDS = "fa3", "fa4", "flashmla", "dsa", "dsv4"
_OUR_SPARSE_KERNELS = "fa3", "flashmla_auto", "flashmla_kv", "flashmla_sparse", "trtllm"


class Layer(NamedTuple):
    """What chooses a layer's kernels."""

    heads: int
    kv_heads: int
    dims: tuple[int, int]
    window: int | None  # keys before the query's own
    soft_cap: float

    @classmethod
    def of(cls, module: Any) -> "Layer":
        window = module.sliding_window_size
        return cls(
            heads=module.tp_q_head_num,
            kv_heads=module.tp_k_head_num,
            dims=(module.head_dim, module.v_head_dim),
            window=window if window > 0 else None,
            soft_cap=module.logit_cap or 0.0,
        )

    def __str__(self) -> str:
        dims = "/".join(map(str, dict.fromkeys(self.dims)))
        window = "" if self.window is None else f", a window of {self.window + 1}"
        cap = ", SoftCap" if self.soft_cap else ""
        return f"{self.heads}/{self.kv_heads} heads of dim {dims}{window}{cap}"


@torch.no_grad()
def prepare(runner: Any) -> None:
    """`runner` is a `ModelRunner`: the model's, and then a draft's."""
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup

    _limits.gpu()  # on another GPU, the variable is a mistake
    resolved = attention_backend_setup.resolve_attention_backend_strs(model_runner=runner)
    named = {resolved.prefill, resolved.decode}
    for name in sorted(named.difference(_OUR_BACKENDS)):
        ours = ", ".join(_OUR_BACKENDS)
        warn_once(f"CUTE leaves the backend {name} to SGLang: it runs under {ours}.")
    if not (backends := named.intersection(_OUR_BACKENDS)):
        return
    model, reason = runner.model_config, None
    if "dsv4" in backends:
        reason = deepseek_v4.why_not()
    elif runner.use_mla_backend:
        reason = _limits.why_not_latent(model.kv_lora_rank, model.qk_rope_head_dim)
    if reason:
        warn_once(f"CUTE leaves this model to SGLang: {reason}.")
        return

    began, calls = time.monotonic(), WarmUp(runner.device)
    deterministic = bool(get_exec().deterministic.enable_deterministic_inference)
    if "dsv4" in backends:
        _prepare_deepseek_v4(runner, calls, deterministic)
    else:
        _prepare_others(runner, backends, calls, deterministic)
    info_once(f"CUTE's kernels are ready, after {time.monotonic() - began:.1f} s.")


def _prepare_deepseek_v4(runner: Any, calls: WarmUp, deterministic: bool) -> None:
    deepseek_v4.take_over(runner, deterministic=deterministic)
    for layer, count in deepseek_v4.layers_of(runner, _modules_of(runner.model)).items():
        layer.warm_up(calls)
        info_once(f"CUTE runs {count} layer{'s' * (count > 1)}: {layer}.")
    if not (indexers := deepseek_v4.indexers_of(runner.model)):
        return
    if reason := deepseek_v4.why_not_indexers(indexers):
        warn_once(f"CUTE leaves the indexer to SGLang: {reason}.")
        return
    deepseek_v4.take_over_indexer()
    calls.indexer_logits(heads=indexers[0].n_heads, dim=indexers[0].head_dim)
    if not (reason := top_k.why_not(runner)):
        top_k.take_over_deepseek_v4(calls, k=indexers[0].index_topk)
    _log_indexer(why_not_top_k=reason)


def _log_indexer(*, why_not_top_k: str | None) -> None:
    if why_not_top_k:
        info_once(f"CUTE runs the indexer's logits. Its top-k stays SGLang's: {why_not_top_k}.")
    else:
        info_once("CUTE runs the indexer's logits and top-k.")


def _prepare_others(runner: Any, backends: set[str], calls: WarmUp, deterministic: bool) -> None:
    flash_attention.take_over(deterministic=deterministic)
    if deterministic:
        warn_once("CUTE leaves unpaged calls to SGLang: deterministic inference is on.")
    if "flashmla" in backends:
        flash_mla.take_over_dense()
    if "dsa" in backends:
        _prepare_sparse(runner, calls)
    for layer, count in Counter(map(Layer.of, _modules_of(runner.model))).items():
        modules = f"{count} attention module{'s' * (count > 1)} with {layer}"
        if reason := _warm_up(layer, runner, backends, calls, deterministic):
            warn_once(f"CUTE leaves {modules} to SGLang: {reason}.")
        else:
            info_once(f"CUTE runs {modules}.")


def _modules_of(model: torch.nn.Module) -> list[Any]:
    """A latent layer has two of these modules: one absorbed, and one with expanded keys."""
    from sglang.srt.layers.radix_attention import RadixAttention

    return [x for x in model.modules() if isinstance(x, RadixAttention)]


def _uses_trtllm() -> bool:
    kernels = get_exec().kernel
    return "trtllm" in (kernels.dsa_prefill_backend, kernels.dsa_decode_backend)


def _prepare_sparse(runner: Any, calls: WarmUp) -> None:
    flash_mla.take_over_sparse()
    if _uses_trtllm():
        flash_mla.take_over_trtllm()
    why_not_top_k = top_k.why_not_sparse(runner)
    for flag in ("dsa_prefill_backend", "dsa_decode_backend"):
        if (kernel := getattr(get_exec().kernel, flag)) not in _OUR_SPARSE_KERNELS:
            option = f"--{flag.replace('_', '-')}"
            warn_once(f"CUTE leaves {option} {kernel} to SGLang: choose flashmla_auto.")
            why_not_top_k = f"{kernel} reads the lists"  # and does not know `MISSING_INDEX`
    model = runner.model_config.hf_text_config
    shape = {"heads": model.index_n_heads, "dim": model.index_head_dim}
    if get_exec().kernel.dsa_paged_mqa_logits_backend == "cutedsl":  # it would get our schedule
        warn_once("CUTE leaves the indexer to SGLang: --dsa-paged-mqa-logits-backend is cutedsl.")
    elif reason := _limits.why_not_indexer(**shape):
        warn_once(f"CUTE leaves the indexer to SGLang: {reason}.")
    else:
        flash_mla.take_over_indexer()
        calls.indexer_logits(**shape)
        dtypes = [torch.float32]
        if flash_mla.has_bf16_prefill_logits():
            calls.indexer_logits(**shape, logits_dtype=torch.bfloat16, paged=False)
            dtypes.append(torch.bfloat16)
        if not why_not_top_k:
            top_k.take_over_sparse(calls, k=model.index_topk, dtypes=dtypes)
        _log_indexer(why_not_top_k=why_not_top_k)


def _warm_up(
    layer: Layer, runner: Any, backends: set[str], calls: WarmUp, deterministic: bool
) -> str | None:
    """Returns why the layer has no kernels, if it has none."""
    dtype, kv_dtype = runner.dtype, runner.kv_cache_dtype
    variant = SoftCap(layer.soft_cap) if layer.soft_cap else None
    paged: dict[str, Any] = {"variant": variant, "batch_invariant": deterministic}
    # Tree drafts and the sparse backend list keys one by one.
    lists_keys = "dsa" in backends or not runner.spec_algorithm.is_none()
    page_sizes = {runner.page_size, 1} if lists_keys else {runner.page_size}

    width = layer.dims[0]
    if runner.use_mla_backend and (plain := _limits.plain_format(width)) and layer.kv_heads == 1:
        if dtype not in _limits.SIXTEEN_BITS:
            return f"the model's dtype must be bfloat16 or float16, got {dtype}"
        # Only `flashmla` reads a dense FP8 cache in place; the others convert it.
        for q_dtype in (dtype, FP8) if "flashmla" in backends and kv_dtype == FP8 else (dtype,):
            for size in page_sizes:
                calls.mla_decode(
                    dtype=q_dtype, heads=layer.heads, width=width, page_size=size, **paged
                )
        if "dsa" in backends:
            kinds = {(dtype, plain), (dtype, _limits.PACKED_FORMATS.get(width, plain))}
            if _uses_trtllm():  # it has plain rows, and rounds the query like them
                kinds.add((kv_dtype, plain))
            for q_dtype, name in kinds:
                calls.sparse_mla(dtype=q_dtype, heads=layer.heads, kv_format=name)
        return None

    kv_dtype = dtype if runner.use_mla_backend else kv_dtype  # expanded keys are not cached
    if reason := _limits.why_not_attention(dtype, kv_dtype, *layer.dims):
        return reason
    shape: dict[str, Any] = {"heads": layer.heads, "kv_heads": layer.kv_heads, "dims": layer.dims}
    if not deterministic:
        calls.ragged_attention(dtype=dtype, variant=variant, **shape)
    if runner.use_mla_backend:
        return None
    paged["window"] = layer.window, 0
    each_mask, model = [paged], runner.model_config.hf_text_config
    if layer.window and getattr(model, "use_bidirectional_attention", None) == "vision":
        each_mask.append(paged | {"variant": [*filter(None, [variant]), calls.any_images()]})
    for q_dtype in {dtype, kv_dtype}:  # over an FP8 cache, SGLang may round the query
        if _limits.why_not_attention(q_dtype, kv_dtype, *layer.dims) is None:
            for size in page_sizes:
                dtypes = {"dtype": q_dtype, "kv_dtype": kv_dtype}
                for options in each_mask:
                    calls.paged_attention(page_size=size, **dtypes, **shape, **options)
    return None
