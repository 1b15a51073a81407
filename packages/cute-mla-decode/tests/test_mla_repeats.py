"""A thousand runs of each kind of kernel give the same bits."""

import pytest
import torch

from support.attention import FP8, assert_repeats
from support.dlpack import mla_decode, sparse_mla
from support.latent import make_paged
from support.sparse import make_sparse

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", [BF16, FP8])
@pytest.mark.parametrize("heads", [16, 32, 128])
def test_mla_decode(target, dtype, heads):
    inputs = make_paged(target, list(range(1, 6000, 500)), 1, heads, 64, dtype)
    assert_repeats(lambda: mla_decode(*inputs, return_lse=True))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("heads", [16, 32, 128])
def test_sparse_mla(target, packed, heads):
    inputs = make_sparse(target, (150,), heads, 700, BF16, packed)
    assert_repeats(lambda: sparse_mla(*inputs, return_lse=True))
