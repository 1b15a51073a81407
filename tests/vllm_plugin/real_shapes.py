"""Narrow models of a few layers, whose attention has the shape of a real one's."""

from benchmarks.engines.models import INDEXER, LATENT, config_of, gqa

_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_GLM = {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 2048}
_GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
MODELS = {
    "qwen3": config_of("Qwen3", "qwen3", **gqa(16, 2, 128)),
    "qwen3.5": config_of(
        "Qwen3_5",
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        **gqa(8, 1, 256),
    ),
    "llama4": config_of(
        "Llama4",
        "llama4_text",
        attention_chunk_size=256,
        no_rope_layers=[1, 0],
        intermediate_size_mlp=1024,
        interleave_moe_layer_step=4,
        num_local_experts=4,
        **gqa(10, 2, 128),
    ),
    "gpt-oss": config_of(
        "GptOss",
        "gpt_oss",
        sliding_window=128,
        num_local_experts=4,
        num_experts_per_tok=4,  # all, so that rounding cannot change the choice
        max_position_embeddings=131072,
        **gqa(16, 2, 64) | _MIXED,
    ),
    "gemma4": config_of(
        "Gemma4",
        "gemma4_text",
        global_head_dim=512,
        sliding_window=512,
        hidden_size_per_layer_input=0,
        **gqa(8, 2, 256) | _MIXED,
    ),
    "mimo": config_of(
        "MiMoV2Flash",
        "llama",  # any type that transformers knows
        v_head_dim=128,
        partial_rotary_factor=0.334,
        layernorm_epsilon=1e-6,
        hybrid_layer_pattern=[1, 0],
        sliding_window=128,
        sliding_window_size=128,
        add_swa_attention_sink_bias=True,
        moe_layer_freq=[0, 0],
        n_routed_experts=4,
        swa_v_head_dim=128,
        **{f"swa_{name}": size for name, size in gqa(16, 2, 192).items()},
        **gqa(16, 1, 192),
    ),
    "deepseek-v3": config_of("DeepseekV3", "deepseek_v3", **LATENT),
    "mistral-small-4": config_of(
        "DeepseekV3", "deepseek_v3", **LATENT | {"kv_lora_rank": 256, "qk_nope_head_dim": 64}
    ),
    "deepseek-v3.2": config_of("DeepseekV32", "deepseek_v32", **LATENT, **INDEXER),
    "glm-5": config_of(
        "GlmMoeDsa", "glm_moe_dsa", indexer_rope_interleave=True, **LATENT | INDEXER | _GLM
    ),
    "glm-5.3": config_of(
        "Glm5Next",
        "glm5_next_text",
        layer_types=["linear_attention", "full_attention"],
        linear_num_heads=4,
        mhc=False,  # TileLang's kernels
        mla_use_nope=True,
        indexer_rope_interleave=True,
        index_kpool=16,
        **LATENT | INDEXER | _GLM | {"qk_nope_head_dim": 256, "qk_rope_head_dim": 0},
    ),
    "deepseek-v4": config_of(
        "DeepseekV4",
        "deepseek_v4",
        num_hidden_layers=3,
        compress_ratios=[0, 4, 128],  # each kind of layer
        num_hash_layers=0,
        num_nextn_predict_layers=0,
        o_groups=2,
        n_routed_experts=8,
        num_experts_per_tok=8,
        topk_method="noaux_tc",
        moe_intermediate_size=256,
        hc_sinkhorn_iters=2,
        **gqa(16, 1, 512),
    ),
}
