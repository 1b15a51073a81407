"""What only a real GPU can show of `sparse_mla`: many SMs and very large inputs."""

import random

import pytest
import torch

from support.attention import int32
from support.dlpack import sparse_mla
from support.latent import make_keys
from support.sparse import check, make_sparse, store

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16
ALL = {"return_lse": True, "return_max_score": True}


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_repeat_their_bits(target, seed):
    rng = random.Random(seed)
    tokens, k = rng.choice([(1, 2048), (3, 5000), (40, 700), (67, 512), (150, 300), (300, 129)])
    heads, dtype = rng.choice([1, 5, 16, 20, 32, 64, 96, 128]), rng.choice([BF16, FP16])
    inputs = make_sparse(target, (tokens,), heads, k, dtype, seed % 2, seed=seed)
    lengths = int32([rng.choice([k, rng.randint(0, k)]) for _ in range(tokens)], inputs[0])
    options = {"topk_length": lengths, "batch_invariant": seed % 3 == 0}
    results = check(*inputs, **options)
    for _ in range(20):
        assert all(map(torch.equal, sparse_mla(*inputs, **ALL, **options), results))


@pytest.mark.parametrize(("heads", "packed"), [(16, True), (128, False)])
def test_a_prefill_of_10000_tokens(target, heads, packed):
    kv = store(make_keys(10_000, torch.Generator().manual_seed(0)), BF16, packed).cuda()
    q = torch.randn(10_000, heads, 576, device="cuda", dtype=BF16)
    indices = torch.randint(10_000, (10_000, 256), device="cuda", dtype=torch.int32)
    table, lengths, starts = int32([[0]], q), int32([10_000], q), int32([0, 10_000], q)
    check(q, kv[None], indices, page_table=table, seqlens=lengths, cu_seqlens_q=starts, causal=True)


@pytest.mark.parametrize("packed", [False, True])
def test_offsets_past_2_to_the_31(target, packed):
    q, kv, indices = make_sparse(target, (2,), 16, 100, packed=packed)
    stride = ((1 << 32) // len(kv) + 16) // 16 * 16
    check(q, kv.new_empty(len(kv) * stride).as_strided(kv.shape, (stride, 1)).copy_(kv), indices)


def test_70000_requests(target):
    check(*make_sparse(target, (70_000, 1), 2, 3, packed=True))


@pytest.mark.parametrize("heads", [16, 64])
def test_a_million_keys_of_one_sign(target, heads):
    q = (torch.randn(1, heads, 576, device="cuda") / 8).half()
    kv = (torch.rand(4096, 576, device="cuda") + 1).half()
    indices = torch.randint(4096, (1, 1 << 20), device="cuda", dtype=torch.int32)
    check(q, kv, indices, batch_invariant=True)
