"""What `precompile` makes of a model's sizes, without transformers. Nothing is compiled."""

import json
import types
from itertools import product

import pytest
import torch

import cute_attention
import cute_core
import cute_mla_decode
import triton_paged_metadata
from cute_attention import CompileError, SoftCap, _model_config
from cute_attention._cli.main import main
from cute_attention.integrations._spans import any_spans
from cute_attention.integrations._tables import any_mask
from cute_core.operation import forget_plans
from cute_mla_decode.spec import MlaSpec
from support.idle_gpu import idle_gpu

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
GEMMA2 = LLAMA | {"head_dim": 256, "attn_logit_softcapping": 50.0, "torch_dtype": "float32"}
GPT2 = {"n_embd": 768, "n_head": 12, "dtype": "float16"}
DEEPSEEK = {
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "head_dim": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
SPARSE = DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 1024}
BF16, FP16 = [torch.bfloat16], [torch.float16]


@pytest.fixture
def asked(monkeypatch):
    """The specs of the last call."""
    specs = set()
    monkeypatch.setattr(cute_core, "precompile", lambda x, **_: specs.clear() or specs.update(x))
    return specs


@pytest.fixture
def indexers(monkeypatch):
    """What triton-paged-metadata was asked to compile."""
    calls = []
    monkeypatch.setattr(triton_paged_metadata, "precompile", lambda x, **y: calls.append((x, y)))
    return calls


def launches_of(run, arch):
    """With those that the calls load for other lengths."""
    with idle_gpu(arch) as loaded:
        run()
    return loaded


def specs_for(asked, arch="sm_90a", **options):
    cute_attention.precompile(architectures=[arch], **options)
    return set(asked)


def specs_with_masks(asked, **shapes):
    """Of these shapes, and of what transformers' masks become at their head dims."""
    own, dtype = shapes.get("variants", []), shapes.get("dtypes", BF16)[0]
    tables = [[*own, any_mask(x)] for x in (dtype, torch.float32)]
    masked = shapes | {"variants": tables, "mla_dtypes": [], "kv_dtypes": []}
    spans = masked | {"variants": [own or None], "block_masks": [any_spans()]}
    return specs_for(asked, **shapes) | specs_for(asked, **masked) | specs_for(asked, **spans)


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        (LLAMA, {}),
        (GEMMA2, {"head_dims": [256], "variants": [SoftCap(1)]}),
        (GPT2, {"head_dims": [64], "dtypes": FP16, "merge_dtypes": FP16}),
        (DEEPSEEK | {"kv_lora_rank": 128}, {"head_dims": [(192, 128)]}),
        (
            DEEPSEEK | {"kv_lora_rank": 256, "num_attention_heads": 16},
            {"head_dims": [(192, 128)], "mla_dtypes": BF16, "mla_formats": ["256+64"]},
        ),
        (DEEPSEEK | {"num_attention_heads": 16}, {"head_dims": [(192, 128)], "mla_dtypes": BF16}),
        (LLAMA | {"head_dim": 100}, {"head_dims": [104]}),
        (LLAMA | {"dtype": "auto", "torch_dtype": "half"}, {"dtypes": FP16, "merge_dtypes": FP16}),
        ({"llm_config": LLAMA}, {}),
        ({"language_config": LLAMA}, {}),
        (
            {"thinker_config": {"text_config": GPT2}},
            {"head_dims": [64], "dtypes": FP16, "merge_dtypes": FP16},
        ),
        ({"text_config": LLAMA, "audio_config": GPT2}, {"head_dims": [128, 64]}),
    ],
)
def test_a_config_stands_for_its_shapes(asked, config, shapes):
    assert specs_for(asked, config=config) == specs_with_masks(
        asked, **{"merge_dtypes": BF16} | shapes
    )


@pytest.mark.parametrize("scheme", [{"num_bits": 8, "type": "float"}, "FP8"])
def test_a_declared_fp8_cache(asked, scheme):
    config = DEEPSEEK | {"quantization_config": {"kv_cache_scheme": scheme}}
    fp8, shape = [torch.float8_e4m3fn], {"head_dims": [(192, 128)]}
    specs = specs_for(asked, config=config | {"num_attention_heads": 16})
    assert specs >= specs_for(asked, **shape, dtypes=BF16 + fp8, kv_dtypes=fp8, mla_dtypes=fp8)


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"model_type": "llama"}, {}, "needs transformers"),
        ({"kv_channels": 256}, {}, "kv_channels, so its head dim of 128 is only a guess"),
        ({"vision_config": {"width": 1152}}, {}, "- vision_config: "),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 4, "type": "int"}}}, {}, "int4"),
        ({"audio_config": LLAMA | {"head_dim": 1024}}, {}, "head dims 1024/1024"),
    ],
)
def test_what_cannot_be_planned_is_named_and_the_rest_compiled(
    asked, monkeypatch, changes, options, named
):
    monkeypatch.setattr(_model_config, "util", types.SimpleNamespace(find_spec=lambda _: None))
    rest = specs_for(asked, config=LLAMA, **options)
    asked.clear()
    with pytest.raises(CompileError, match=named):
        specs_for(asked, config=LLAMA | changes, **options)
    assert asked >= rest


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("gpus", [1, 2, 4, 8, 16])
def test_tensor_parallel_size_chooses_the_latent_kernels(asked, monkeypatch, arch, gpus):
    specs = specs_for(asked, arch, config=DEEPSEEK, tensor_parallel=gpus)
    forget_plans()
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)

    def run():
        for tokens in (1, 2, 3, 8, 16):
            for page, invariant in product((1, 64), (False, True)):
                q, keys = torch.empty(1, tokens, 128 // gpus, 576), torch.empty(1, page, 576)
                q = q.view(1, 1, -1, 576) if invariant else q  # engines pad their heads
                inputs = q.bfloat16(), keys.bfloat16(), table, lengths
                cute_attention.mla_decode(*inputs, batch_invariant=invariant)

    launched = launches_of(run, arch)
    assert launched <= specs
    assert {spec for spec in specs if isinstance(spec, MlaSpec)} <= launched


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("gpus", [1, 2, 4, 8, 16])
def test_an_indexer_brings_sparse_attention(asked, indexers, monkeypatch, arch, gpus):
    dense = specs_for(asked, arch, config=DEEPSEEK, tensor_parallel=gpus)
    specs = specs_for(asked, arch, config=SPARSE, tensor_parallel=gpus)
    shape = {"heads": 32, "dim": 128, "k": 1024, "dtypes": BF16, "kv_formats": ["512+64", "v32"]}
    in_vllm = shape | {"scale_format": "ue8m0", "logits_dtype": torch.bfloat16}
    assert indexers == [(arch, shape)] + [(arch, in_vllm)] * (arch == "sm_100a")
    forget_plans()

    def run():
        for heads in (n for n in (8, 16, 32, 64, 128) if n >= 128 // gpus):  # engines pad them
            q, indices = torch.empty(1, heads, 576).bfloat16(), torch.zeros(1, 1024).int()
            for cache in (q.new_empty(4, 576), q.new_empty((4, 656), dtype=torch.uint8)):
                cute_attention.sparse_mla(q, cache, indices)

    launched = launches_of(run, arch)
    assert launched | dense <= specs
    assert {spec for spec in specs - dense if isinstance(spec, MlaSpec)} <= launched


def test_sparse_attention_without_a_model(asked, indexers):
    assert main(["precompile", "--sparse-mla", "fp16", "--arch", "sm_90a"]) == 0
    kinds = ({"dtype": "float16", "packed": packed} for packed in (False, True))
    assert asked == {x for y in kinds for x in cute_mla_decode.sparse_kernel_specs("sm_90a", **y)}
    assert not indexers


@pytest.mark.full
def test_a_models_indexer_goes_to_tritons_cache(asked, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    specs_for(asked, config=SPARSE)
    count = len(list(tmp_path.glob("*/*.cubin")))
    assert count and f"indexer's {count} kernels for sm_90a" in capsys.readouterr().err


def test_the_command_adds_its_flags_to_the_config(asked, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    flags = ["--tp", "4", "--head-dim", "96", "--dtype", "bf16", "--kv-dtype", "fp8"]
    shapes = {"kv_dtypes": [torch.float8_e4m3fn], "merge_dtypes": BF16}
    expected = specs_with_masks(asked, head_dims=[64], **shapes)
    expected |= specs_for(asked, head_dims=[96], **shapes)
    for path in (tmp_path, tmp_path / "config.json"):
        asked.clear()
        assert main(["precompile", "--config", str(path), *flags, "--arch", "sm_90a"]) == 0
        assert asked == expected


@pytest.mark.parametrize(
    ("text", "gpus", "message"),
    [
        (None, 1, "No such file"),
        ("{", 1, "must be a JSON file"),
        ("[]", 1, "must hold a JSON object"),
        ("{}", 1, "must have a model_type, or num_attention_heads"),
        ('{"n_head": 4}', 1, "must have hidden_size"),
        ('{"n_head": [4]}', 1, "n_head must be a positive int"),
        (json.dumps(LLAMA), 3, "must divide the model's 32 heads, got 3"),
        (json.dumps(LLAMA), 0, "tensor_parallel must be a positive int"),
        (json.dumps(DEEPSEEK | {"index_topk": 8}), 1, "must have index_n_heads"),
        (json.dumps(LLAMA | {"kv_channels": 256}), 1, "could not plan"),
    ],
)
def test_a_bad_config_is_refused(asked, capsys, tmp_path, text, gpus, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    assert main(["precompile", "--config", str(tmp_path), "--tp", str(gpus)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(asked, tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    assert specs_for(asked, config=tmp_path) == specs_for(asked, config=LLAMA)


def test_tensor_parallel_needs_a_config(asked):
    with pytest.raises(ValueError, match="tensor_parallel must come with config"):
        cute_attention.precompile(tensor_parallel=2)
