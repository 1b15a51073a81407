"""Small transformers models with random weights, in which attention's features matter."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cute_attention.integrations.transformers import register

WINDOW = 8
_COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.15,  # scores of about 1, so that keys are told apart
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 2,
}
_SIZES = {
    "llama": {"head_dim": 128},
    "gemma2": {
        "head_dim": 256,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 144,
        "tie_word_embeddings": False,
    },
    # Every token takes every expert, so that rounding cannot change the routing.
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
    },
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 6, "index_n_heads": 8, "index_head_dim": 128},
    "mistral": {"head_dim": 64, "sliding_window": WINDOW},
    "llama4_text": {"head_dim": 64, "attention_chunk_size": WINDOW, "moe_layers": []}
    | {"intermediate_size_mlp": 64},
}
FAMILIES = ["llama", "gemma2", "gpt_oss", "deepseek_v3"]


def make_config(family, **changes):
    return AutoConfig.for_model(family, **_COMMON | _SIZES.get(family, {}) | changes)


def make_models(family, device="cpu", dtype=torch.float32, kind=AutoModelForCausalLM, **changes):
    """The model with our attention, and the same weights in float32 with eager attention."""
    register()
    torch.manual_seed(0)
    config = make_config(family, **changes)
    ours = kind.from_config(copy.deepcopy(config), attn_implementation="cute", dtype=dtype)
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 0, 3)
    eager = kind.from_config(config, attn_implementation="eager", dtype=torch.float32)
    eager.load_state_dict(ours.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def make_prompts(lengths, device="cpu", side="left"):
    ids = torch.randint(1, 96, (len(lengths), max(lengths)), generator=torch.manual_seed(1))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def make_packed(rows, device="cpu"):
    """`rows` holds the lengths of each row's sequences."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ids = torch.randint(1, 96, positions.shape, generator=torch.manual_seed(2))
    return {"input_ids": ids.to(device), "position_ids": positions.to(device)}


def generate(model, prompts, steps, **options):
    """The tokens, and each step's logits as (batch, steps, vocabulary)."""
    wanted = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    result = model.generate(**prompts, max_new_tokens=steps, **wanted, **options)
    return result.sequences, torch.stack(result.logits, 1)


@torch.no_grad()
def logits_along(model, prompts, tokens):
    """What `generate` should have seen at each step, if it chose these tokens."""
    known = prompts["attention_mask"].shape[1]
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, tokens.shape[1] - known), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(tokens, attention_mask=mask, position_ids=positions).logits[:, known - 1 : -1]


def worst_error(logits, expected):
    """The largest relative error of a token."""
    assert logits.shape == expected.shape
    return ((logits.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
