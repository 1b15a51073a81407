"""What the three kinds of backend share."""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from cute_attention_plugins import BACKEND

#: Smaller pages work too, but threads must gather them.
PAGE_MULTIPLE = 16
#: Without `--block-size`. A step in which a request takes a new page costs the host a launch.
_USUAL_PAGE_SIZE = 64
FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
PLAIN_CACHES = "auto", "bfloat16", "float16"

logger = init_logger("vllm.cute_attention")  # under vLLM's, for its handler and level


class CuteBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _USUAL_PAGE_SIZE

    @classmethod
    def why_not(cls, layer: Any) -> str | None:
        """What vLLM's own questions miss. `layer` is its `AttentionSelectorConfig`."""
        raise NotImplementedError
