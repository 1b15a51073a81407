"""vLLM's attention layers of DeepSeek-V4 and V4.1, from their rotated queries to their output.

The rest of these models is CUDA kernels, so a layer is built by hand, with one step's metadata:
one request decodes, and one prefills a few tokens. For that, vLLM's own kernel reads the caches.
"""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from generation import our_log
from vllm_environment import ON_GPU

from cute_attention import reference
from cute_attention.integrations.vllm import deepseek_v4, start_up
from cute_mla_decode.cache_formats import CACHE_FORMATS
from support.attention import int32
from support.idle_gpu import idle_gpu

DEVICE = "cuda" if ON_GPU else "cpu"
HEADS, PADDED_HEADS, WINDOW, TOP_K, PAGE = 5, 64, 16, 8, 64
#: Both requests have the same keys. The first token decodes.
POSITIONS = 90, 97, 98, 99
LENGTH = 100


def make_keys(count):
    """Exact in every format: each 16 channels are e2m1's values, times a power of two."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.randint(8, (count, 32, 16))]
    values[..., 0] = 6
    values *= torch.randn(values.shape).sign() * 2.0 ** -torch.randint(1, 4, (count, 32, 1))
    return values.flatten(1).to(DEVICE, torch.bfloat16)


def make_cache(keys, name, page):
    """The keys start at page 1, and pages are padded as in vLLM."""
    size = page * CACHE_FORMATS[name].width
    pool = keys.new_full((len(keys) // page + 2, size + -size % 576), 0xFF, dtype=torch.uint8)
    cache = pool[:, :size].unflatten(1, (page, -1))
    slots = page + torch.arange(len(keys), device=DEVICE)
    reference.append_mla_cache(cache, keys, slots, kv_format=name)
    return cache


class Step:
    def __init__(self, monkeypatch, model, ratio, window_format, compressed_format):
        torch.manual_seed(0)
        module = import_module(f"vllm.models.{model}.nvidia.flashmla")
        self.keys, self.compressed = make_keys(LENGTH), make_keys(LENGTH // ratio)
        self.chosen = torch.stack([torch.randperm(p // ratio)[:TOP_K] for p in POSITIONS])
        self.has_two = compressed_format is not None
        self.layer = layer = object.__new__(module.DeepseekV4FlashMLAAttention)
        torch.nn.Module.__init__(layer)
        vars(layer).update(
            prefix="compressed",
            compressed_cache_prefix="compressed" if self.has_two else None,
            n_local_heads=HEADS,
            _prefill_num_heads=PADDED_HEADS,
            compress_ratio=ratio,
            window_size=WINDOW,
            scale=512**-0.5,
            attn_sink=torch.linspace(0, 40, PADDED_HEADS, device=DEVICE),
            kv_mxfp8=window_format == "v41",
            kv_cache_dtype="nvfp4_ds_mla" if compressed_format == "v41_fp4" else "fp8_ds_mla",
            kv_cache=make_cache(self.compressed, compressed_format or "v4", PAGE // ratio),
            swa_cache_layer=SimpleNamespace(
                prefix="window", kv_cache=make_cache(self.keys, window_format, PAGE)
            ),
            topk_indices_buffer=self.chosen.to(DEVICE, torch.int32),
            max_num_batched_tokens=len(POSITIONS),
            max_image_tokens=0,
            is_kv_source=True,
            use_pcp=False,
            indexer=None,
        )
        context = SimpleNamespace(attn_metadata=self._metadata(ratio))
        buffers = SimpleNamespace(
            get_simultaneous=lambda *kinds: [self.keys.new_zeros(x, dtype=t) for x, t in kinds]
        )
        monkeypatch.setattr(module, "get_forward_context", lambda: context)
        monkeypatch.setattr(module, "current_workspace_manager", lambda: buffers)
        for name in deepseek_v4.FUNCTIONS:  # so that they are put back
            monkeypatch.setattr(module, name, getattr(module, name))
        gathers = import_module(f"vllm.models.{model}.common.ops.cache_utils")
        monkeypatch.setattr(gathers, "has_cutedsl", lambda: False)  # Triton's needs no QuACK

    def _metadata(self, ratio):
        def ints(values):
            return int32(values, self.keys)

        table, starts = ints([[1, 2], [1, 2]]), ints([0, 1, len(POSITIONS)])
        gathered = len(POSITIONS) - 1 + WINDOW - 1
        compressed = len(self.compressed) * self.has_two
        window = SimpleNamespace(
            num_decodes=1,
            num_decode_tokens=1,
            num_prefills=1,
            num_prefill_tokens=len(POSITIONS) - 1,
            block_table=table,
            block_size=PAGE,
            query_start_loc=starts,
            query_start_loc_cpu=starts.cpu(),
            token_to_req_indices=ints([0, 1, 1, 1]),
            is_valid_token=ints([1] * len(POSITIONS)).bool(),
            decode_swa_indices=ints([[[PAGE + POSITIONS[0] - i for i in range(2 * WINDOW)]]]),
            decode_swa_lens=ints([WINDOW]),
            prefill_seq_lens=ints([LENGTH]),
            prefill_gather_lens=ints([gathered]),
            prefill_left_visible=None,
            prefill_right_visible=None,
            get_prefill_chunk_plan=lambda **_: [(0, 1, compressed, compressed + gathered)],
            **{f"tile_sched_{kind}": object() for kind in ("swaonly", "c1a", "c2a", "c4a")},
        )
        second = SimpleNamespace(block_table=table, block_size=PAGE) if self.has_two else None
        return {"window": window, "compressed": second}

    def start(self):
        """Returns the log."""
        config = SimpleNamespace(
            compilation_config=SimpleNamespace(static_forward_context={"layer": self.layer}),
            device_config=SimpleNamespace(device=DEVICE),
        )
        with our_log() as log:
            start_up.prepare(config)
        return log

    def run(self):
        q = self.keys.new_full((len(POSITIONS), PADDED_HEADS, 512), torch.nan)
        q[:, :HEADS].normal_()
        out = torch.full_like(q, torch.nan)
        self.layer.forward_mqa(q, None, int32(POSITIONS, q), out)
        return q[:, :HEADS], out[:, :HEADS]

    def expected(self, q):
        for row, position, chosen in zip(q.double(), POSITIONS, self.chosen, strict=True):
            keys = [self.keys[position + 1 - WINDOW : position + 1]]
            keys = torch.cat(keys + [self.compressed[chosen]] * self.has_two).double()
            sink = self.layer.attn_sink[:HEADS, None]
            yield torch.cat([row @ keys.T * 512**-0.5, sink], dim=1).softmax(1)[:, :-1] @ keys

    def check(self):
        q, out = self.run()
        for got, wanted in zip(out, self.expected(q), strict=True):
            assert (got - wanted).norm() < 5e-3 * wanted.norm()


@pytest.mark.parametrize(
    "kind",
    [
        ("deepseek_v4", 1, "v4", None),
        ("deepseek_v4", 4, "v4", "v4"),
        ("deepseek_v41", 1, "v4", "v4"),
        ("deepseek_v41", 2, "v41", "v41_fp4"),
    ],
    ids=str,
)
def test_a_step(kind, monkeypatch):
    if ON_GPU and kind[3] == "v41_fp4" and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("vLLM has this format only on Blackwell")
    step = Step(monkeypatch, *kind)
    caches = f"a {kind[2]} cache" + f" and a {kind[3]} one of compressed keys" * step.has_two
    assert step.start()[0] == f"CUTE runs 1 layer: sparse MLA with {HEADS} heads, {caches}."
    step.check()


@pytest.mark.arch("sm_100a")
def test_a_step_on_blackwell_kernels(target, monkeypatch):
    step = Step(monkeypatch, "deepseek_v4", 4, "v4", "v4")
    deepseek_v4.take_over(step.layer)
    step.check()


@pytest.mark.skipif(ON_GPU, reason="plans for host tensors")
def test_no_step_needs_another_kernel(monkeypatch):
    step = Step(monkeypatch, "deepseek_v4", 4, "v4", "v4")
    with idle_gpu("sm_90a") as loaded:
        step.start()
        ready = set(loaded)
        step.run()
    assert ready and loaded == ready
