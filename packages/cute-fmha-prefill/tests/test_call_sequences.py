"""No call, however bad its offsets, lengths and tables, affects a later one."""

import math
from functools import partial

import pytest
import torch

from cute_attention import reference
from support.attention import assert_close, int32
from support.call_sequences import SEEDS, attention_calls, check_garbage_between
from support.dlpack import attention, attention_workspace


@pytest.mark.parametrize("seed", SEEDS)
def test_garbage_between_valid_calls(target, seed):
    """All calls share one workspace."""
    _, (q, _, v), arrays, _ = attention_calls(target, attention)[0]
    workspace = max(
        (attention_workspace(q, v, batch_invariant=x, **arrays) for x in (False, True)), key=len
    )
    calls = attention_calls(target, partial(attention, workspace=workspace))
    check_garbage_between(target, calls, seed, simulated_rounds=3)


@pytest.mark.parametrize("call", [0, 1], ids=["ragged", "paged"])
def test_overlapping_requests_are_served_and_harm_no_later_call(target, call):
    """They have more tiles than a tensor of this size can have otherwise."""
    _, inputs, arrays, _ = attention_calls(target, attention)[call]
    q = inputs[0] if target.is_gpu else inputs[0].repeat(3, 1, 1)
    inputs, total = (q, *inputs[1:]), len(q)
    expected = attention(*inputs, **arrays)
    overlapping = arrays | {"cu_seqlens_q": int32([0, total - 5, 5, total], q)}
    out = attention(*inputs, **overlapping, out=torch.full_like(q, math.nan))
    exact = reference.attention(*(x.double() for x in inputs), **overlapping)
    assert out.isfinite().all()
    for own in (slice(5), slice(-5, None)):  # the rows that only one request claims
        assert_close(out[own], None, exact[own], None)
    assert torch.equal(attention(*inputs, **arrays, out=out.fill_(math.nan)), expected)
