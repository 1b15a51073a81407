"""What only a real GPU can show of `mla_decode`: many SMs and very large inputs."""

import random

import pytest
import torch

from support.attention import FP8, assert_close, int32, offsets
from support.dlpack import mla_decode
from support.latent import assert_right, check, make_paged

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize("seed", range(24))
def test_random_batches(target, seed):
    rng = random.Random(seed)
    batch, heads = rng.choice([1, 3, 40, 150]), rng.choice([1, 5, 8, 16, 20, 32, 64, 96, 128])
    even = rng.random() < 0.4
    lengths = [
        rng.randint(900, 960) if even else int(2 ** rng.uniform(0, 12)) for _ in range(batch)
    ]
    tokens = [rng.randint(0, 4) for _ in lengths]
    queries = (sum(tokens) + 2,) if seed % 2 else rng.randint(1, 5)
    page, dtype = rng.choice([1, 16, 64, 256]), rng.choice([BF16, FP16, FP8])
    q, *rest = make_paged(target, lengths, queries, heads, page, dtype, seed)
    options = {"cu_seqlens_q": offsets(tokens, q)} if seed % 2 else {}
    out, _ = check(q, *rest, causal=True, batch_invariant=seed % 3 == 0, **options)
    for _ in range(20):
        again = mla_decode(q, *rest, causal=True, batch_invariant=seed % 3 == 0, **options)
        assert torch.equal(again, out)


@pytest.mark.parametrize("page", [1, 64])
def test_offsets_past_2_to_the_31(target, page):
    q, cache, *rest = make_paged(target, [200, 100], 1, page=page)
    stride = ((1 << 31) // (len(cache) - 2) + 8) // 8 * 8
    pool = cache.new_empty(len(cache) * stride)
    check(q, pool.as_strided(cache.shape, (stride, 576, 1)).copy_(cache), *rest)


def test_70000_requests(target):
    q, keys = (torch.randn(70_000, n, 576, device="cuda").bfloat16() for n in (2, 3))
    scores = q.double() @ keys.double().mT / 24
    expected = scores.softmax(-1) @ keys[..., :512].double()
    assert_close(mla_decode(q[:, None], keys)[:, 0], None, expected, None)


@pytest.mark.parametrize(
    ("heads", "dtype"), [(16, FP16), (64, FP16), (16, FP8), (64, FP8)], ids=str
)
def test_a_million_keys_of_one_sign(target, heads, dtype):
    """Even weights on such values show any bias in a long sum. Every SM has a whole request."""
    batch, count = target.device.sm_count, 1 << 20
    q = (torch.randn(1, 1, heads, 576, device="cuda") / 8).to(dtype)
    keys = (torch.rand(1, count, 576, device="cuda") + 1).to(dtype)
    out, lse = mla_decode(q.expand(batch, -1, -1, -1), keys.expand(batch, -1, -1), return_lse=True)
    assert_right(out[-1:], lse[-1:], q, keys)
    check(q, keys.view(-1, 64, 576), int32([list(range(count // 64))], q), int32([1_000_003], q))
