"""With `batch_invariant`, a token has the same bits whether decoded, verified or prefilled."""

import random
from typing import NamedTuple

import pytest
import torch

from support.attention import FP8, check, int32, make_qkv, offsets
from support.dlpack import attention
from support.invariance import (
    assert_same_bits,
    invariant_options,
    listed,
    paged,
    rows_of,
    steps_of,
    too_many_to_split,
)
from support.overrides import shorten_segments

pytestmark = pytest.mark.slow

BF16, FP16 = torch.bfloat16, torch.float16


class Model(NamedTuple):
    dtype: torch.dtype = BF16
    cache: torch.dtype | None = None
    dims: tuple[int, int] = (128, 128)
    heads: tuple[int, int] = (4, 2)
    left: int | None = None
    sink: bool = False
    variant: str = ""


MODELS = {
    "window-sink": Model(left=300, sink=True),
    "plain": Model(),
    "short-window": Model(left=20),
    "fp16": Model(FP16, dims=(64, 64), heads=(5, 1), sink=True),
    "fp8-cache": Model(cache=FP8, left=400),
    "fp8": Model(FP8, left=500, sink=True),
    "fp8-wide": Model(FP8, dims=(256, 256)),
    "fp8-512": Model(FP8, dims=(512, 512), heads=(2, 1), left=300),
    "192": Model(dims=(192, 128), left=333),
    "256": Model(dims=(256, 256), heads=(2, 2)),
    "512": Model(dims=(512, 512), heads=(2, 1), left=300),
    "alibi": Model(variant="alibi", left=300),
    "softcap": Model(variant="softcap", sink=True),
    "sigmoid": Model(variant="sigmoid", left=300),
    "hooks": Model(variant="hooks", left=300, sink=True),
}
FULL = pytest.mark.full


class Sequence:
    """One sequence, of which the last `tokens` have queries. Steps are (start, stop) positions."""

    def __init__(self, target, model, keys, tokens, seed=0):
        q, k, v = make_qkv(target, (tokens,), (keys,), model.heads, model.dims, BF16, seed)
        v[..., 0] = -0.0  # a sum of zeros must always get the same sign
        self.q = q.to(model.dtype)
        self.k, self.v = (x.to(model.cache or model.dtype) for x in (k, v))
        self.first, self.left = keys - tokens, keys if model.left is None else model.left
        self.generator = torch.Generator().manual_seed(seed)
        self.options = invariant_options(model.variant, model.sink, model.heads[0], q.device)
        self.options["window"] = model.left, None
        if self.k.itemsize == 1:
            self.options["k_descale"] = torch.tensor(0.7, device=q.device)
            self.options["v_descale"] = torch.tensor(-1.3, device=q.device)

    def prefill(self, function):
        results = function(self.q[None], self.k[None], self.v[None], **self.options)
        return [x[0] for x in listed(results)]

    def compare(self, expected, steps, page, padding=0):
        """Run the steps as one batch. The keys before a step's window are gone."""
        lengths = [stop + padding for _, stop in steps]
        starts = [max(start - self.left, 0) + padding for start, _ in steps]
        padded = [torch.cat([x[:padding], x]) for x in (self.k, self.v)]
        caches, table = paged(padded, lengths, page or max(lengths), self.generator, starts)
        options = self.options | {"seqused_k": int32(lengths, table)}
        options["cu_seqlens_q"] = offsets([stop - start for start, stop in steps], table)
        if padding:
            options["seqstart_k"] = int32([padding] * len(steps), table)
        if page:
            options["page_table"] = table
        else:
            caches = [x.view(torch.uint8)[table[:, 0]].view(x.dtype) for x in caches]
        results = attention(rows_of(self.q, steps, self.first), *caches, **options)
        assert_same_bits(listed(results), [rows_of(x, steps, self.first) for x in expected])


@pytest.mark.parametrize(
    "name", [x if x == "window-sink" else pytest.param(x, marks=FULL) for x in MODELS]
)
def test_a_token_has_the_same_bits_in_any_step(target, monkeypatch, name):
    """The prefill and the chunk fold their segments themselves, and the others are split."""
    shorten_segments(monkeypatch)
    sequence = Sequence(target, MODELS[name], keys=900, tokens=300)
    expected = sequence.prefill(check)
    sequence.compare(expected, [(899, 900), (766, 770), (620, 790), (640, 641)], page=16)
    sequence.compare(expected, [(811, 812), (600, 603)], page=None, padding=37)


@FULL
@pytest.mark.parametrize("name", ["plain", "window-sink", "fp8", "fp8-cache"])
@pytest.mark.parametrize(("page", "padding"), [(1, 0), (64, 37), (256, 0)])
def test_any_layout_of_the_keys(target, name, page, padding):
    sequence = Sequence(target, MODELS[name]._replace(heads=(2, 1)), keys=2400, tokens=200)
    steps = [(2399, 2400), (2238, 2243), (2200, 2350)]
    sequence.compare(sequence.prefill(check), steps, page, padding)


@FULL
@pytest.mark.sms(16)
def test_chunks_that_are_split_and_steps_that_are_not(target, monkeypatch):
    """Alone, a chunk of two tiles is split; a short step's many heads can outgrow the workspace."""
    shorten_segments(monkeypatch)
    sequence = Sequence(target, Model(heads=(2, 1), left=300), keys=900, tokens=800)
    sequence.compare(sequence.prefill(check), [(700, 850)], page=64)
    sequence = Sequence(target, Model(heads=(16, 16)), keys=520, tokens=128)
    expected = sequence.prefill(check)
    sequence.compare(expected, [(519, 520), (400, 520)], page=64)


@FULL
@pytest.mark.parametrize("segments", [31, 32, 33])
def test_hooks_come_after_any_number_of_segments(target, monkeypatch, segments):
    """The fold kernel takes 32 steps at a time, and the hooks take one of their own."""
    shorten_segments(monkeypatch, doublings=0)
    model = Model(heads=(2, 1), sink=True, variant="hooks")
    keys = 128 * segments
    sequence = Sequence(target, model, keys, tokens=260)
    expected = sequence.prefill(attention)
    sequence.compare(expected, [(keys - 1, keys)], page=64)
    sequence.compare(expected, [(keys - 260, keys)] * too_many_to_split(target), page=64)


@FULL
def test_an_underflow_has_the_same_sign(target, monkeypatch):
    """The last keys' values are negative, and each earlier segment outweighs them by e**60."""
    shorten_segments(monkeypatch)
    sequence = Sequence(target, Model(heads=(1, 1)), keys=384, tokens=260)
    q, k, v = (x.zero_() for x in (sequence.q, sequence.k, sequence.v))
    q[..., 0], k[:128, :, 0], k[128:256, :, 0], v[256:] = 128**0.5, 120, 60, -1
    expected = sequence.prefill(attention)
    sequence.compare(expected, [(383, 384)], page=64)
    sequence.compare(expected, [(124, 384)] * too_many_to_split(target), page=64)


@FULL
@pytest.mark.parametrize("dim", [72, 136])
def test_the_fold_kernel_ends_with_the_row(target, monkeypatch, dim):
    """Its warps take 128 channels each."""
    shorten_segments(monkeypatch)
    sequence = Sequence(target, Model(dims=(dim, dim)), keys=400, tokens=140)
    sequence.compare(sequence.prefill(check), [(399, 400), (300, 302)], page=16)


@FULL
def test_padded_queries_get_zeros(target):
    sequence = Sequence(target, Model(sink=True), keys=1100, tokens=2)
    q = torch.cat([sequence.q, sequence.q.new_ones(200, 4, 128)])[None]
    keys = sequence.k[None], sequence.v[None]
    results = check(q, *keys, seqused_q=int32([2], q), **sequence.options)
    assert_same_bits([x[0, :2] for x in results], sequence.prefill(attention))
    assert not results[0][0, 2:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("keys", "tokens"), [(5000, 5000), (70_000, 5000)])
def test_long_sequences(target, name, keys, tokens):
    rng, model = random.Random(keys), MODELS[name]
    if model.left and model.left > 100 and keys > tokens:
        model = model._replace(left=10 * model.left)  # across several segments
    sequence = Sequence(target, model, keys, tokens)
    expected = sequence.prefill(attention)
    assert expected[0].isfinite().all()
    sequence.compare(expected, [(keys - 1, keys)], page=64)
    for page, padding in [(16, 0), (1, 0), (None, 37), (256, 5)]:
        sequence.compare(expected, steps_of(rng, keys - tokens, keys, 4), page, padding)
