"""Once a worker has its model: loads all kernels, and logs what runs on them and what does not."""

import time
from collections import defaultdict
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from .._warm_up import INDEXER_PAGE_SIZE, WarmUp
from . import deepseek_v4, indexer
from .backend import CuteBackend, logger
from .selection import left_to_vllm
from .sparse import SparseImpl, why_not_indexer


@torch.inference_mode()
def prepare(vllm_config: Any) -> None:
    every = get_layers_from_vllm_config(vllm_config, AttentionLayerBase).values()
    ours, others, v4_layers = defaultdict(list), defaultdict(list), defaultdict(list)
    v4_parts = set()  # each of a layer's caches counts as a layer too
    for layer in filter(deepseek_v4.is_ours, every):
        deepseek_v4.take_over(layer)
        v4_layers[deepseek_v4.kind_of(layer)].append(layer)
        v4_parts.update(layer.modules())
    for layer in (layer for layer in every if layer not in v4_parts):
        backend = layer.get_attn_backend()
        if issubclass(backend, CuteBackend):
            ours[layer.impl.describe(layer)].append(layer)
        elif not backend.is_ssm() and not _is_of_an_indexer(backend):
            others[backend.get_name(), _reason_for(backend)].append(layer)
    for (name, reason), layers in others.items():
        logger.warning_once("CUTE leaves %s to %s: %s.", _count(layers), name, reason)
    if not ours and not v4_layers:
        return

    began, calls = time.monotonic(), WarmUp(vllm_config.device_config.device)
    for description, layers in ours.items():
        logger.info_once("CUTE runs %s: %s.", _count(layers), description)
        layers[0].impl.warm_up(layers[0], calls)
    for kind, layers in v4_layers.items():
        logger.info_once("CUTE runs %s: %s.", _count(layers), str(kind))
        kind.warm_up(calls)
    indexed = [x for layers in v4_layers.values() for x in layers if x.indexer is not None]
    if indexed or any(isinstance(layers[0].impl, SparseImpl) for layers in ours.values()):
        _prepare_indexer(vllm_config, calls, indexed)
    logger.info_once("CUTE's kernels are ready, after %.1f s.", time.monotonic() - began)


def _prepare_indexer(vllm_config: Any, calls: WarmUp, v4_layers: list[Any]) -> None:
    if why_not := why_not_indexer(vllm_config):
        logger.warning_once("CUTE leaves the indexer to DeepGEMM: %s.", why_not)
        return
    page_sizes = deepseek_v4.indexer_page_sizes(v4_layers) or {INDEXER_PAGE_SIZE}
    indexer.take_over(vllm_config, calls, page_sizes)
    if left := list(filter(deepseek_v4.scores_only_candidates, v4_layers)):
        reason = "it scores only candidate blocks"
        logger.warning_once("CUTE leaves the indexer of %s to vLLM: %s.", _count(left), reason)


def _is_of_an_indexer(backend: Any) -> bool:
    """Its caches count as layers. GLM-5.3 has a second one, for the keys not yet pooled."""
    return issubclass(backend, DeepseekV32IndexerBackend) or "INDEXER" in backend.get_name()


def _reason_for(backend: type) -> str:
    """A layer may have wrapped the chosen class in a subclass."""
    for path, reason in left_to_vllm.items():
        if issubclass(backend, resolve_obj_by_qualname(path)):
            return reason
    return "the model or another option names that backend"


def _count(layers: list[Any]) -> str:
    return "1 layer" if len(layers) == 1 else f"{len(layers)} layers"
