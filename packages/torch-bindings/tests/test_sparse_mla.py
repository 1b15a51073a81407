"""`sparse_mla`'s kernels against float64, with NaN in every slot that is not chosen."""

from itertools import product

import pytest
import torch

from support.sparse import check, make_sparse

BF16, FP16 = torch.bfloat16, torch.float16
full = pytest.mark.full


@pytest.mark.parametrize(
    ("heads", "packed", "dtype"),
    [
        pytest.param(*case, marks=full)
        for case in product((1, 16, 20, 32, 33, 64, 65, 128, 150), (False, True), (BF16, FP16))
    ],
)
def test_any_heads_over_either_cache(target, heads, packed, dtype):
    q, kv, indices = make_sparse(target, (2, 2), heads, 450, dtype, packed)
    check(q, kv, indices, scale=0.03)
