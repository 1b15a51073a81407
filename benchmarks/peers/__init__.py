"""The peers' names, and which of them take a paged shape.

A peer's function plans, outside the timed graph, as a model's layers share a plan. It returns the
call for one layer, and raises ImportError if the peer is not installed.
"""

from collections.abc import Callable, Iterable
from functools import partial

from .. import gpu
from ..batch import Batch
from ..case import FP8
from ..shape import Shape
from ..stack import LayerCall
from . import cudnn, fa3, fa4, flashinfer, flashmla, trtllm

Makers = dict[str, Callable[[Batch], LayerCall]]

NAMES = (
    *("vllm-fa3", "sglang-fa3", "fa4", "cudnn", "cudnn-dsl", "cudnn-mla", "flashmla"),
    *("fi-fa2", "fi-fa3", "fi-xqa", "fi-mla", "fi-trtllm", "vllm-topk", "sglang-topk", "fi-topk"),
    *("fa3", "fa2", "flex", "deepgemm", "torch"),
)
_SECOND_SETTINGS = {
    "vllm-fa3": "vllm-fa3-s32",
    "fi-fa2": "fi-fa2-exact",
    "fi-trtllm": "fi-trtllm-q16",
    "fa4": "fa4-dense",
    "vllm-topk": "vllm-topk-row",
    "fa3": "fa3-split",
    "flashmla": "vllm-flashmla",
}
# These have no code for the other GPU, and FlashAttention-3 would end the process for it.
_HOPPER_ONLY = "vllm-fa3", "sglang-fa3", "fa3", "fi-fa3", "fi-mla"
_BLACKWELL_ONLY = ("fi-trtllm",)
_FLASHMLA_VALUES = 512
_USUAL_LATENT_KEY = 576
_MOST_GRAPH_TOKENS = 1024  # of a step that vLLM captures


def with_settings(names: Iterable[str]) -> set[str]:
    """A peer that is timed in two settings has a second name in the results."""
    return {each for name in names for each in (name, _SECOND_SETTINGS.get(name, name))}


def runs_here(name: str) -> bool:
    return name not in with_settings(_HOPPER_ONLY if gpu.is_blackwell() else _BLACKWELL_ONLY)


def _blackwell_peers(shape: Shape) -> Makers:
    if shape.is_latent:
        is_usual = (
            shape.qk_dim == _USUAL_LATENT_KEY and not shape.is_fp8
        )  # these calls take no other
        return {"fi-trtllm": trtllm.paged_latent, "fa4": fa4.paged_latent} if is_usual else {}
    peers: Makers = {"fi-trtllm": trtllm.paged, "fa4": fa4.paged}
    if shape.is_decode:
        peers["fa4-dense"] = partial(fa4.paged, dense=True)
        if shape.q_dtype != shape.kv_dtype:
            peers["fi-trtllm-q16"] = partial(trtllm.paged, rounds_query=False)
    return peers


def _hopper_peers(shape: Shape) -> Makers:
    peers: Makers = {"vllm-fa3": fa3.vllm}
    if sum(shape.queries) <= _MOST_GRAPH_TOKENS:
        peers["vllm-fa3-s32"] = partial(fa3.vllm, splits=32)
    peers["sglang-fa3"] = fa3.sglang
    if shape.kind == "mla":
        peers["fi-mla"] = flashinfer.mla
    if shape.is_latent and shape.v_dim == _FLASHMLA_VALUES:
        call = flashmla.decode if shape.kind == "mla" else flashmla.sparse
        builds = ["flashmla"] if shape.is_fp8 else flashmla.BUILDS
        peers |= {name: partial(call, build=name) for name in builds}
    if shape.kind == "mla" and shape.qk_dim == shape.v_dim:  # these two would end the process
        del peers["sglang-fa3"], peers["flashmla"]
    if shape.is_latent:
        return peers
    if shape.is_decode:
        peers["fi-xqa"] = flashinfer.xqa
    elif not shape.is_fp8:
        peers["fa4"] = fa4.paged  # it does not split keys here, which a decode step needs
        if not shape.sink:
            peers["fi-fa3"] = partial(flashinfer.prefill, backend="fa3")
    return peers


def paged_peers(shape: Shape) -> Makers:
    """Those for the present GPU."""
    peers = _blackwell_peers(shape) if gpu.is_blackwell() else _hopper_peers(shape)
    if shape.kind == "mla":
        peers["cudnn-mla"] = partial(cudnn.paged, dsl=True)
    if shape.is_latent:
        return peers

    if not shape.sink and shape.q_dtype != FP8:
        if shape.max_queries == 1:
            peers["fi-fa2"] = partial(flashinfer.decode, for_any_lengths=True)
            peers["fi-fa2-exact"] = partial(flashinfer.decode, for_any_lengths=False)
        else:
            peers["fi-fa2"] = partial(flashinfer.prefill, backend="fa2")
    if not shape.is_fp8:
        if not shape.sink:
            peers["cudnn"] = partial(cudnn.paged, dsl=False)
        peers["cudnn-dsl"] = partial(cudnn.paged, dsl=True)
    return peers
