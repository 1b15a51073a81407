"""A vLLM engine for a configuration alone. The same configuration always has the same weights."""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker.workspace import current_workspace_manager

from .models import Config

#: vLLM's `kernel_config`. Its warm-ups take minutes, and a run compiles what it needs.
NO_WARM_UPS = {
    "enable_jit_warmup": False,
    "enable_cutedsl_warmup": False,
    "enable_flashinfer_autotune": False,
}
#: vLLM fixes its workspace's size when it captures graphs. Without the warm-ups no prefill has run
#: by then, and GLM-5.3's linear layers would find it too small.
_WORKSPACE_BYTES = 64 << 20
_folder = tempfile.TemporaryDirectory()


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    """Under vLLM's dummy weights every softmax is flat. Under these, a score's variance is 1."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        current_workspace_manager().get_simultaneous(((_WORKSPACE_BYTES,), torch.uint8))
        for name, weight in model.named_parameters():
            seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            if not weight.is_floating_point():
                weight.zero_()
            elif "norm" in name:  # it starts as the identity
                is_scale = name.endswith(("q_norm.weight", "k_norm.weight"))
                if is_scale and model_config.hf_text_config.model_type == "gemma4_text":
                    weight.fill_(len(weight) ** -0.25)  # that model does not scale its scores
            elif "sink" in name:
                weight.normal_(std=2, generator=seeded)
            elif "bias" in name or weight.dim() == 1:
                weight.normal_(std=0.02, generator=seeded)
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5, generator=seeded)


def options_for(config: Config) -> dict[str, Any]:
    """Arguments of `vllm.LLM`. Its engine must be in this process, which has the loader."""
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "load_format": "seeded", "skip_tokenizer_init": True}
