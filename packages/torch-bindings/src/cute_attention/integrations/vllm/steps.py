"""A step's requests as the host knows them, for the builders of latent layers.

A step of a small model, or of one GPU's share of a large one, waits for the host. vLLM's builders
serve every parallel mode, with a dozen operations on tensors. Ours take the usual steps, with NumPy
and one copy to the GPU, and hand them the others.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

#: Other classes, such as Kimi K3's, run a prefill themselves from vLLM's metadata.
_PLAIN_LAYERS = "MLAAttention", "DeepseekV32Attention"


def are_plain(vllm_config: Any, layer_names: list[str]) -> bool:
    """Whether this rank has all these layers' keys, and only our code reads their metadata."""
    parallel = vllm_config.parallel_config
    layers = vllm_config.compilation_config.static_forward_context
    return (
        parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        and all(type(layers[name]).__name__ in _PLAIN_LAYERS for name in layer_names)
    )


class Requests(NamedTuple):
    """As a paged kernel takes them."""

    page_table: Tensor
    lengths: Tensor  # in keys
    offsets: Tensor  # of the queries

    @classmethod
    def leading(cls, batch: Any, count: int) -> "Requests":
        """Views of the runner's own buffers, so a CUDA graph follows them."""
        return cls(
            leading(batch.block_table_tensor, count),
            leading(batch.seq_lens, count),
            leading(batch.query_start_loc, count + 1),
        )


class Step(NamedTuple):
    """Some consecutive requests of a step."""

    first: int
    offsets: np.ndarray  # of their queries, among the step's tokens
    lengths: np.ndarray  # in keys; where drafts are verified, upper bounds

    @classmethod
    def of(cls, batch: Any) -> "Step":
        """`batch` is vLLM's `CommonAttentionMetadata`."""
        return cls(0, batch.query_start_loc_cpu.numpy(), batch.seq_lens_cpu_upper_bound.numpy())

    @property
    def requests(self) -> slice:
        return slice(self.first, self.first + len(self.lengths))

    @property
    def tokens(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    def query_lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def key_offsets(self) -> np.ndarray:
        return np.concatenate(([0], self.lengths.cumsum()))

    def visible_keys(self) -> np.ndarray:
        """For each token: its position, plus one."""
        tokens = np.arange(self.offsets[0] + 1, self.offsets[-1] + 1)
        return tokens + (self.lengths - self.offsets[1:]).repeat(self.query_lengths())

    def split(self, most_tokens: int) -> tuple["Step", "Step"]:
        """Before the first request with more query tokens. vLLM puts those last."""
        is_longer = self.query_lengths() > most_tokens
        at = int(is_longer.argmax()) if is_longer.any() else len(is_longer)
        return (
            Step(self.first, self.offsets[: at + 1], self.lengths[:at]),
            Step(self.first + at, self.offsets[at:], self.lengths[at:]),
        )

    def cut(self, most_keys: int) -> Iterator["Step"]:
        """Into groups with at most so many keys, or with one request."""
        ends, at = self.key_offsets(), 0
        while at < len(self.lengths):
            end = max(int(ends.searchsorted(ends[at] + most_keys, side="right")) - 1, at + 1)
            yield Step(self.first + at, self.offsets[at : end + 1], self.lengths[at:end])
            at = end


def shared_fields(batch: Any, *, decodes: int, decode_tokens: int) -> dict[str, Any]:
    """Of vLLM's metadata, dense or sparse. It calls the absorbed requests decodes."""
    return {
        "num_reqs": batch.num_reqs,
        "max_query_len": batch.max_query_len,
        "max_seq_len": batch.max_seq_len,
        "num_actual_tokens": batch.num_actual_tokens,
        "query_start_loc": batch.query_start_loc,
        "slot_mapping": batch.slot_mapping,
        "num_decodes": decodes,
        "num_decode_tokens": decode_tokens,
        "num_prefills": batch.num_reqs - decodes,
    }


def upload(*arrays: np.ndarray, device: torch.device) -> tuple[Tensor, ...]:
    """As int32, in one copy that does not wait for the GPU."""
    joined = async_tensor_h2d(np.concatenate(arrays, dtype=np.int32), device)
    return joined.split_with_sizes([len(x) for x in arrays])


def leading(x: Tensor, count: int) -> Tensor:
    """A slice costs microseconds, even if it is the whole."""
    return x if x.shape[0] == count else x[:count]
