"""A tiny random model, and inputs for it, for any of transformers' model types.

A type's default configuration is shrunk by the names of its sizes, but keeps its head dims and one
layer of each kind. `_SPECIAL` has what some types need besides.
"""

import copy
import inspect
import re
from contextlib import suppress
from itertools import product
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.configuration_auto import model_type_to_module_name

from cute_attention.integrations._survey import model_class

TOKENS, VOCABULARY, WINDOW = 14, 128, 5
_MOST_PARAMETERS = 60_000_000
_LAYERS = r"(.*_)?(num_hidden_layers|num_layers|n_layers?|layers|depth|num_blocks)"
_HEADS = r"(?!index|linear|mamba)(.*_)?(attention_heads|num_heads|n_heads?|num_head)"
_KV_HEADS = r"(.*_)?(key_value_heads|kv_heads)"
_WIDTHS = "embed_dim", "hidden_size", "d_model", "n_embd", "dim", "hidden_dim", "emb_dim"
#: The most that a size may be, by its name.
_LIMITS = {
    r".*(intermediate_size|ffn_dim|d_ff|n_inner|d_inner|ffn_hidden_size|intermediate_dim).*": 32,
    r".*(lora_rank|mlp_dim|d_state|state_size|hidden_size_per_layer_input)": 16,
    r".*(experts_per_tok|top_k_experts|moe_topk|moe_k|top_k).*": 2,
    r".*(_experts|expert_num)": 4,
    r"linear_num_.*heads|index_n_heads": 2,
    r"n_group|topk_group|(mamba_)?n_groups|o_groups|first_k_dense_replace": 1,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|attention_chunk_size": WINDOW,
    r"local_attention": 6,
    r"(mamba_)?chunk_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
#: Sizes that some default configurations leave unset.
_UNSET = {
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "n_routed_experts": 4,
    "num_experts": 4,
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "vocab_size": VOCABULARY,
    "prediction_length": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}
_SSM = {"mamba_n_heads": 4, "mamba_d_head": "auto"}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}}
#: What a type needs before it is shrunk. Most of these defaults do not run as they are.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1], "num_hidden_layers": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}
    },
    "dbrx": {"d_model": 128, "n_heads": 2, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "esmc": {"pad_token_id": 1, "vocab_size": VOCABULARY},
    "gemma3n_text": {"intermediate_size": 32, "num_kv_shared_layers": 0},
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [16] * 4}},
    "zamba": {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "hidden_size": 64,
        "num_hidden_layers": 5,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "tie_word_embeddings": False,
    },
    "chameleon": _IMAGE_TOKENS,
    "emu3": _IMAGE_TOKENS,
    "deepseek_v4": {"index_topk": 2},
    "deepseek_v32": {"index_topk": 6},
    "glm_moe_dsa": {"index_topk": 6},
    "glm4v_text": _MROPE,
    "glm_image_text": _MROPE,
    "glm4v_moe_text": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "minimax_m3_vl_text": {
        "num_hidden_layers": 2,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
    },
    "mistral3": {"vision_feature_layer": -1},
    "mllama_text_model": {"num_hidden_layers": 2, "cross_attention_layers": [1]},
    "mllama_vision_model": {
        "intermediate_layers_indices": [0],
        "vision_output_dim": 320,
        "attention_heads": 2,
        "hidden_size": 160,
    },
    "flava_image_codebook": {"hidden_size": 8, "num_groups": 1},
    "gemma3": {"mm_tokens_per_image": 4},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "step3p5": {"sliding_window": WINDOW},
    "videoprism_vision_model": {"image_size": 36, "num_frames": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        "num_attention_heads": 2,
        "hidden_size": 160,
        "n_mamba_heads": 2,
        "num_hidden_layers": 2,
        "layers_block_type": ["mamba", "hybrid"],
    },
}


def model_types():
    """Those whose code uses transformers' masks, or asks which attention it should use."""
    models, uses = (
        Path(transformers.__file__).parent / "models",
        "masking_utils|_attn_implementation",
    )
    return [
        name
        for name in sorted(CONFIG_MAPPING.keys())
        for files in [(models / model_type_to_module_name(name)).glob("modeling_*.py")]
        if any(re.search(uses, file.read_text()) for file in files)
    ]


def _parts(config):
    return {name: x for name, x in vars(config).items() if isinstance(x, PreTrainedConfig)}


def _named(pattern, values):
    return [name for name, x in values.items() if type(x) is int and re.fullmatch(pattern, name)]


def _widths(config, heads):
    """The new width for each old one, of all the parts, since they must fit each other."""
    found, values = {}, config.to_dict()
    for part in _parts(config).values():
        found |= _widths(part, heads)
    count = next((values[name] for name in _named(_HEADS, values)), 0)
    width = next((values[name] for name in _WIDTHS if type(values.get(name)) is int), None)
    if width and count > heads:
        found[width] = width // count * heads
    return found


def _shrunk(config, heads, widths):
    """The entries of a configuration with at most so many heads, unless `widths` is empty."""
    values = config.to_dict()
    values |= {x: y for x, y in _UNSET.items() if values.get(x, 0) is None}
    if values.get("head_dim", 0) is None and values.get("num_attention_heads"):
        values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    for name in (
        "out_features",
        "out_indices",
        "stage_names",
        "_name_or_path",
        "output_attentions",
    ):
        values.pop(name, None)
    if "mamba_expand" in values and "mamba_d_head" in values and "mamba_d_ssm" not in values:
        values |= _SSM
    for name in _named(_LAYERS, values):
        count = values[name]
        lists = [x for x, y in values.items() if isinstance(y, list) and len(y) == count > 2]
        kinds = {repr([values[x][i] for x in lists]): i for i in reversed(range(count))}
        kept = sorted({*sorted(kinds.values())[:4], 0, min(1, count - 1)}) if count > 2 else None
        if kept and "shared" not in name:
            values |= {x: [values[x][i] for i in kept] for x in lists} | {name: len(kept)}
            if own := values.get("per_layer_config"):
                own = {int(i): x for i, x in own.items()}
                values["per_layer_config"] = {n: own[i] for n, i in enumerate(kept) if i in own}
    for sizes in (values, *(values.get("per_layer_config") or {}).values()):
        query_heads = {x[name] for x in (values, sizes) for name in _named(_HEADS, x)}
        for name in _named(_KV_HEADS, sizes) if widths else ():
            sizes[name] = min(sizes[name], heads if sizes[name] in query_heads else heads // 2)
        for name in _named(_HEADS, sizes) if widths else ():
            sizes[name] = min(sizes[name], heads)
        for name in _named(
            r"(?!.*head_dim|.*vocab|codebook).*(size|dim|d_model|n_embd|width|channels|sample_groups)",
            sizes,
        ):
            if not re.search("image|window|patch|chunk", name):
                sizes[name] = widths.get(sizes[name], sizes[name])
        for pattern, limit in _LIMITS.items():
            sizes |= {name: min(sizes[name], limit) for name in _named(pattern, sizes)}
    for number, name in enumerate(_named(r".*token_(id|index)|pad_index|mask_index", values)):
        if values[name] >= 3:  # the inputs stay clear of these
            values[name] = VOCABULARY - 1 - number
    if isinstance(values.get("eos_token_id"), list):
        values["eos_token_id"] = VOCABULARY - 1
    if type(values.get("image_size")) is type(values.get("patch_size")) is int:
        patches = 4 if "depths" not in values else 56  # which stages halve
        values["image_size"] = min(values["image_size"], patches * values["patch_size"])
    values |= {x: 0.0 for x, y in values.items() if type(y) is float and "drop" in x}
    values |= {x: _shrunk(part, heads, widths) for x, part in _parts(config).items()}
    text, vision = values.get("text_config"), values.get("vision_config")
    if text and vision and "hidden_size" in text:  # the defaults of these do not fit each other
        name = "hidden_size" if vision["model_type"] == "qwen2_vl_vision" else "out_hidden_size"
        vision |= {name: text["hidden_size"]} if name in vision else {}
    return values


def _mended(config):
    parts = {name: _mended(part) for name, part in _parts(config).items()}
    if special := _SPECIAL.get(config.model_type):
        return type(config)(**parts | copy.deepcopy(special))
    vars(config).update(parts)
    return config


def default_config(model_type):
    return _mended(CONFIG_MAPPING[model_type]())


def tiny_configs(model_type):
    """To try in turn. The last keeps its widths."""
    default = default_config(model_type)
    for heads in (2, 4, None):
        yield lambda heads=heads: type(default).from_dict(
            _shrunk(default, heads, _widths(default, heads) if heads else {})
        )


def build(config, attention, weights=None):
    """Without `weights`, they are of a size at which every key, gate and sink matters."""
    kind = model_class(config)
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    with torch.device("meta"):
        empty = None if weights else kind._from_config(copy.deepcopy(config), **options)
    if empty is not None and sum(x.numel() for x in empty.parameters()) > _MOST_PARAMETERS:
        raise MemoryError("the model is not tiny")
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()
    if weights:
        model.load_state_dict(weights)
        return model
    with torch.no_grad():
        for x in (x for x in model.parameters() if x.is_floating_point() and x.numel()):
            if x.dim() > 1:
                x.normal_(0, (x.numel() / len(x) if x.dim() != 3 else max(x.shape[1:])) ** -0.5)
            else:
                x.add_(0.1 * torch.randn_like(x))
    return model


def takes(model, name):
    return name in inspect.signature(model.forward).parameters


def inputs_for(model):
    """Two rows of whatever the model takes, to try in turn."""
    config = model.config
    random = torch.Generator().manual_seed(1)

    def size(*names, default):
        parts = config, *_parts(config).values()
        found = (getattr(part, name, None) for part in parts for name in names)
        return next((x for x in found if x), default)

    def noise(*shape):
        return torch.randn(shape, generator=random)

    ids = torch.randint(3, 90, (2, TOKENS), generator=random)
    text = {"input_ids": ids} if takes(model, "input_ids") else {}
    decoder = {"decoder_input_ids": ids[:, :6].flip(1)} if takes(model, "decoder_input_ids") else {}
    side = size("image_size", default=64)
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    sides = [x if x < 512 else 128 for x in sides]
    channels, bins = (
        size("num_channels", default=3),
        size("num_mel_bins", "feature_size", default=80),
    )
    frames = size("num_frames", "frames_per_clip", default=2)
    patch = size("patch_size", default=14)
    patch = patch if isinstance(patch, int) else patch[-1]
    pixels = channels * size("temporal_patch_size", default=1) * patch**2
    grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
    others = [
        {"pixel_values": lambda: noise(2, channels, *sides)},
        {"pixel_values": lambda: noise(2, frames, channels, *sides)},
        {"pixel_values": lambda: noise(2, 1, channels, *sides)},
        {"pixel_values_videos": lambda: noise(2, frames, channels, *sides)},
        {"pixel_values": lambda: noise(24, pixels), "grid_thw": lambda: grid},
        {"hidden_states": lambda: noise(24, pixels), "grid_thw": lambda: grid},
        {
            "pixel_values": lambda: noise(2, 16, pixels),
            "pixel_attention_mask": lambda: (torch.arange(16) < torch.tensor([[16], [8]])).long(),
            "spatial_shapes": lambda: grid[:, 1:],
        },
        {"pixel_values": lambda: noise(24, channels, patch, patch), "grid_thw": lambda: grid},
        {"input_ids": lambda: ids, "bbox": lambda: ids[..., None].expand(-1, -1, 4) * 5},
        {
            "pixel_values": lambda: noise(24, pixels),
            "grid_thw": lambda: grid,
            "merge_sizes": lambda: grid[:, 0],
        },
        {"input_values": lambda: noise(2, 4000)},
        {"input_values": lambda: noise(2, size("max_length", default=64), bins)},
        {"past_values": lambda: noise(2, size("context_length", default=32), 1)},
        {"input_values": lambda: noise(2, 1, 8000)},
        {
            "input_features": lambda: noise(
                2, 64, size("feature_projection_input_dim", default=bins)
            )
        },
        {"input_features": lambda: noise(2, bins, 2 * size("max_source_positions", default=32))},
        {"inputs_embeds": lambda: noise(2, TOKENS, size("hidden_size", default=64))},
    ]
    if text:
        yield text | decoder
    for other in (x for x in others if all(takes(model, name) for name in x)):
        made = {name: make() for name, make in other.items()}
        yield from (text | made | decoder, made | decoder) if text else [made | decoder]


def with_image(model):
    """A prompt with an image, if the model takes one in a usual form."""
    config, vision = model.config, getattr(model.config, "vision_config", None)
    token, patch = getattr(config, "image_token_id", None), getattr(vision, "patch_size", None)
    if not (takes(model, "pixel_values") and type(token) is type(patch) is int):
        return None
    side = getattr(vision, "image_size", None)
    side = side if type(side) is int else 4 * patch
    random, tiles = torch.Generator().manual_seed(2), getattr(vision, "max_num_tiles", 1)
    shapes = [
        *((*leading, 3, side, side) for leading in ((1,), (1, 1), (1, 1, tiles))),
        (16, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2),
        (16, 3, patch, patch),
    ]
    for shape, count, left_out in product(shapes, (4, 16, 1, 17), (None, "image_sizes")):
        ids = torch.tensor([[5, 6, *[token] * count, 7, 8, 9]])
        usual = {
            "pixel_values": torch.randn(shape, generator=random),
            "image_sizes": torch.tensor([[side, side]]),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(1, 1, tiles, dtype=torch.long),
            "token_type_ids": (ids == token).long(),
            "mm_token_type_ids": (ids == token).long(),
            "decoder_input_ids": ids[:, :2],
        }
        inputs = {"input_ids": ids} | {name: x for name, x in usual.items() if takes(model, name)}
        inputs.pop(left_out, None)
        with suppress(Exception), torch.no_grad():
            model(**inputs)
            return inputs
    return None


def tiny_model(model_type):
    """A model that runs with eager attention, and its inputs. Raises LookupError if none does."""
    errors = []
    try:
        model_class(default_config(model_type))
        for make_config in tiny_configs(model_type):
            try:
                model = build(make_config(), "eager")
            except Exception as error:
                errors.append(error)
                continue
            for inputs in inputs_for(model):
                try:
                    with torch.no_grad():
                        model(**inputs)
                    return model, inputs
                except Exception as error:
                    errors.append(error)
    except Exception as error:
        errors.append(error)
    raise LookupError(f"no tiny model runs with eager: {errors[:1] or 'its inputs are unknown'}")
