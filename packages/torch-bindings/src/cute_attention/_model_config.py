"""Reads what a model's attention needs from its Hugging Face `config.json`."""

import json
import os
from collections.abc import Iterator, Mapping
from importlib import util
from pathlib import Path
from typing import Any, NamedTuple

from cute_core.runtime.checks import expect
from cute_mla_decode.dense import LATENT, ROTARY

#: A path to `config.json` or its folder, the file's contents, or a transformers configuration.
Config = str | os.PathLike[str] | Mapping[str, Any] | Any

_HEADS = "num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads"
_WIDTHS = "hidden_size", "n_embd", "d_model", "dim"


class Indexer(NamedTuple):
    """Every GPU has all its heads."""

    heads: int
    dim: int
    k: int


class Layers(NamedTuple):
    """The attention layers of a model, or of one of its parts, on one GPU."""

    heads: int
    head_dims: list[tuple[int, int]]
    softcap: float | None
    latent: bool  # it can decode with `mla_decode`
    indexer: Indexer | None  # it chooses the keys that a token sees
    patterned: bool  # it has masks that no band can say


def read_config(config: Config) -> dict[str, Any]:
    if isinstance(config, (str, os.PathLike)):
        path = Path(config, "config.json") if Path(config).is_dir() else Path(config)
        try:
            config = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"config must be a JSON file, got {path}: {error}") from None
        expect(isinstance(config, dict), "config", "hold a JSON object", path)
    if hasattr(config, "to_dict"):
        return config.to_dict()
    wanted = "be a path, a dict or a transformers configuration"
    expect(isinstance(config, Mapping), "config", wanted, type(config).__name__, TypeError)
    return _with_defaults(dict(config))


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The file leaves out a part's defaults, which only transformers knows."""
    if "text_config" in config and util.find_spec("transformers"):
        from transformers import CONFIG_MAPPING

        if config.get("model_type") in CONFIG_MAPPING:
            return CONFIG_MAPPING[config["model_type"]].from_dict(config).to_dict()
    return config


def dtype_of(config: Mapping[str, Any]) -> str:
    """A float32 checkpoint is run in bf16."""
    parts = config, config.get("text_config") or {}
    named = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    name = str(next(filter(None, named), "")).removeprefix("torch.")
    return "float16" if name == "float16" else "bfloat16"


def layers_of(config: Mapping[str, Any], tensor_parallel: int) -> list[Layers]:
    fits = isinstance(tensor_parallel, int) and tensor_parallel > 0
    expect(fits, "tensor_parallel", "be a positive int", repr(tensor_parallel))
    # Only the language model must be split; an engine may copy the other parts to every GPU.
    text = config.get("text_config") or config
    found = [_layers(text, tensor_parallel, "vision_config" in config)]
    for part in _parts(config):
        if part is not text and all(_size(part, *x, needed=False) for x in (_HEADS, _WIDTHS)):
            found.append(_layers(part, 1, False))
    return found


def _parts(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for name, part in config.items():
        if name.endswith("_config") and name != "per_layer_config" and isinstance(part, Mapping):
            yield part
            yield from _parts(part)


def _size(config: Mapping[str, Any], *names: str, needed: bool = True) -> int:
    """The first of these entries that is set, or 0."""
    for name in names:
        if size := config.get(name):
            fits = isinstance(size, int) and size > 0
            expect(fits or not needed, f"config's {name}", "be a positive int", repr(size))
            return size if fits else 0
    expect(not needed, "config", f"have {names[0]}", "none")
    return 0


def _head_dims(config: Mapping[str, Any], heads: int) -> list[tuple[int, int]]:
    if config.get("kv_lora_rank"):
        rotary = config.get("qk_rope_head_dim") or 0
        return [(_size(config, "qk_nope_head_dim") + rotary, _size(config, "v_head_dim"))]
    dim = _size(config, "head_dim", "d_kv", needed=False)
    dim = dim or (_size(config, "embed_dim", needed=False) or _size(config, *_WIDTHS)) // heads
    others = filter(None, map(config.get, ("global_head_dim", "swa_head_dim")))
    return [(dim, config.get("v_head_dim") or dim), *((x, x) for x in others)]


def _layers(config: Mapping[str, Any], tensor_parallel: int, has_images: bool) -> Layers:
    heads = _size(config, *_HEADS, "decoder_attention_heads")
    wanted = f"divide the model's {heads} heads"
    expect(heads % tensor_parallel == 0, "tensor_parallel", wanted, tensor_parallel)
    special = ({**config, **own} for own in (config.get("per_layer_config") or {}).values())
    dims = sorted({x for layer in (config, *special) for x in _head_dims(layer, heads)})
    rank, rotary = config.get("kv_lora_rank"), config.get("qk_rope_head_dim")
    indexer = None
    if k := _size(config, "index_topk", needed=False):
        indexer = Indexer(_size(config, "index_n_heads"), _size(config, "index_head_dim"), k)
    patterned = has_images or bool(indexer or config.get("attention_chunk_size"))
    latent, cap = (rank, rotary) == (LATENT, ROTARY), config.get("attn_logit_softcapping")
    return Layers(heads // tensor_parallel, dims, cap, latent, indexer, patterned)
