"""With `batch_invariant`, a token has the same bits whether decoded, verified or prefilled."""

import random

import pytest
import torch

from support.attention import FP8, int32, offsets
from support.dlpack import mla_decode, sparse_mla
from support.invariance import (
    assert_same_bits,
    invariant_options,
    listed,
    paged,
    rows_of,
    steps_of,
    too_many_to_split,
)
from support.latent import assert_right, make_keys
from support.overrides import shorten_segments

pytestmark = pytest.mark.slow

BF16, FP16 = torch.bfloat16, torch.float16
#: (heads, dtype, variant, sink)
MODELS = [
    (16, BF16, "", True),
    (20, FP16, "", False),
    (64, BF16, "", True),
    (128, BF16, "", False),
    (16, FP8, "", False),
    (64, FP8, "", True),
    (16, BF16, "hooks", True),
    (64, BF16, "hooks", False),
    (16, BF16, "sigmoid", False),
    (64, BF16, "alibi", False),
]
FULL = pytest.mark.full


class Sequence:
    """One sequence, of which the last `tokens` have queries. Steps are (start, stop) positions."""

    def __init__(self, target, model, keys, tokens):
        heads, dtype, variant, sink = model
        self.generator, device = torch.Generator().manual_seed(0), target.torch_device
        self.q = torch.randn(tokens, heads, 576, generator=self.generator).to(device, dtype)
        self.keys = make_keys(keys, self.generator).index_fill(1, torch.tensor(0), -0.0)
        self.keys, self.first = self.keys.to(device, dtype), keys - tokens
        self.options = invariant_options(variant, sink, heads, device) | {"out_scale": 0.7}

    def arguments(self, steps, page):
        lengths = [stop for _, stop in steps]
        (cache,), table = paged([self.keys], lengths, page, self.generator)
        starts = offsets([stop - start for start, stop in steps], table)
        inputs = rows_of(self.q, steps, self.first), cache, table, int32(lengths, table)
        return inputs, self.options | {"cu_seqlens_q": starts}

    def run(self, steps, page):
        inputs, options = self.arguments(steps, page)
        return listed(mla_decode(*inputs, **options))

    def compare(self, expected, steps, page):
        assert_same_bits(self.run(steps, page), [rows_of(x, steps, self.first) for x in expected])


@pytest.mark.parametrize(
    "model", [MODELS[0], *(pytest.param(x, marks=FULL) for x in MODELS[1:])], ids=str
)
def test_a_token_has_the_same_bits_in_any_step(target, monkeypatch, model):
    """The prefill has too many rows to be split, and crosses a segment's end."""
    shorten_segments(monkeypatch)
    tokens = max(1 + 1024 // (6 * model[0]), 4)
    keys = 514 if model[0] > 64 else 386
    sequence, whole = Sequence(target, model, keys, tokens), [(keys - tokens, keys)]
    expected = sequence.run(whole, page=64)
    if sequence.options["return_lse"]:
        inputs, options = sequence.arguments(whole, page=64)
        del options["return_lse"]
        assert_right(*expected, *inputs, **options)
    sequence.compare(expected, [(keys - 1, keys), (keys - 3, keys - 1), (keys - 4, keys - 3)], 64)


@FULL
@pytest.mark.parametrize("model", [MODELS[1], (64, BF16, "", False)], ids=str)
def test_an_underflow_has_the_same_sign(target, monkeypatch, model):
    """The last keys' values are negative, and the first keys outweigh them by e**120."""
    shorten_segments(monkeypatch, doublings=0)
    tokens = 1 + 1024 // (3 * model[0])
    sequence = Sequence(target, model, keys=384, tokens=tokens)
    q, keys = sequence.q.zero_(), sequence.keys.zero_()
    q[..., -1], keys[:64, -1], keys[64:256, -1], keys[256:, :512] = 24, 120, 60, -1
    expected = sequence.run([(384 - tokens, 384)] * too_many_to_split(target), page=64)
    sequence.compare(expected, [(383, 384)], page=64)


@FULL
@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("model", [MODELS[0], MODELS[6]], ids=str)
@pytest.mark.parametrize("segments", [32, 33])
def test_the_fold_kernel_takes_32_segments_at_a_time(target, monkeypatch, model, segments):
    """Three tokens outgrow the workspace, so their CTA folds them itself."""
    shorten_segments(monkeypatch, doublings=0)
    keys = 64 * segments
    sequence = Sequence(target, model, keys, tokens=3)
    expected = sequence.run([(keys - 3, keys)] * too_many_to_split(target), page=64)
    sequence.compare(expected, [(keys - 1, keys)], page=64)


@FULL
@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("model", [MODELS[2], MODELS[3], MODELS[7]], ids=str)
def test_a_large_batch_folds_some_requests_itself(target, monkeypatch, model):
    """Most lie whole in one CTA's range. Alone, each is split and left to the fold kernel."""
    shorten_segments(monkeypatch)
    sequence = Sequence(target, model, keys=514, tokens=450)
    short, long = (129, 130), (513, 514)
    alone = [sequence.run([step], page=64) for step in (short, long)]
    count = target.device.sm_count
    together = sequence.run([short] * count + [long] + [short] * count, page=64)
    expected = [torch.cat([x] * count + [y] + [x] * count) for x, y in zip(*alone, strict=True)]
    assert_same_bits(together, expected)


@FULL
@pytest.mark.parametrize("model", [MODELS[0], MODELS[2], MODELS[4]], ids=str)
def test_the_first_tokens_and_small_pages(target, monkeypatch, model):
    shorten_segments(monkeypatch)
    sequence = Sequence(target, model, keys=68, tokens=68 if model[0] < 64 else 12)
    expected = sequence.run([(sequence.first, 68)], page=64)
    sequence.compare(expected, [(67, 68), (62, 66), (sequence.first, sequence.first + 1)], page=1)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(("keys", "tokens"), [(2500, 2500), (66_000, 1000)])
def test_long_sequences(target, model, keys, tokens):
    rng, sequence = random.Random(keys), Sequence(target, model, keys, tokens)
    expected = sequence.run([(keys - tokens, keys)], page=64)
    assert expected[0].isfinite().all()
    sequence.compare(expected, [(keys - 1, keys)], page=64)
    for page in (16, 1):
        sequence.compare(expected, steps_of(rng, keys - tokens, keys, 4), page)


@pytest.mark.parametrize(
    ("heads", "k"),
    [(16, 200), pytest.param(128, 200, marks=FULL), pytest.param(64, 2048, marks=pytest.mark.gpu)],
)
@pytest.mark.one_arch
def test_a_sparse_token_has_the_same_bits_in_any_step(target, heads, k):
    """A prefill pads its lists to one width, which a decode step need not share."""
    generator, device = torch.Generator().manual_seed(0), target.torch_device
    q = torch.randn(4, heads, 576, generator=generator).to(device, BF16)
    kv = make_keys(3 * k, generator).to(device, BF16)
    indices = torch.randint(3 * k, (4, k), generator=generator).to(device, torch.int32)
    indices[2, 72:] = -1
    options = {"batch_invariant": True, "return_lse": True}
    options["sink"] = torch.linspace(0, 9, heads, device=device)
    expected = sparse_mla(q, kv, indices, **options)
    for token, width in [(1, k), (2, 72)]:
        own = slice(token, token + 1)
        alone = sparse_mla(q[own], kv, indices[own, :width], **options)
        assert_same_bits(alone, [x[own] for x in expected])
