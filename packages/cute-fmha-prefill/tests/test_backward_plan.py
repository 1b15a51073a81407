"""The backward pass's choices for calls that are too large for the simulator."""

import pytest

from cute_core.runtime.gpus import Device
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill.backward import AttentionBackward
from cute_fmha_prefill.backward.plan import plan


def main_params(tokens, dim=128, arch="sm_90a", heads=(32, 8), **options):
    q, k = (TensorInfo.contiguous((2, tokens, n, dim), "bfloat16") for n in heads)
    tensors = dict.fromkeys(("q", "out", "grad_out", "grad_q"), q)
    tensors |= dict.fromkeys(("k", "v", "grad_k", "grad_v"), k)
    call = AttentionBackward(**tensors, causal=True, **options)
    device = Device.any_of(arch)._replace(sm_count=132, l2_bytes=50 << 20)
    return plan(call, device).launches[1].params


@pytest.mark.parametrize(
    ("options", "is_cleared"),
    [
        ({"tokens": 1500}, False),
        ({"tokens": 20000, "window": (700, 0)}, False),
        ({"tokens": 20000}, True),
        ({"tokens": 1500, "deterministic": True}, True),
        ({"tokens": 1500, "dim": 256}, True),
        ({"tokens": 1500, "arch": "sm_100a"}, True),
    ],
    ids=str,
)
def test_the_accumulator_is_cleared_unless_few_tiles_share_a_row(options, is_cleared):
    assert main_params(**options).scratch.is_cleared == is_cleared


def test_a_window_lets_a_tile_take_all_its_heads():
    assert main_params(20000).pack == 1
    assert main_params(20000, window=(700, 0)).pack == 4


def test_a_fixed_order_takes_fewer_heads_a_tile():
    assert main_params(7000).pack == 2
    assert main_params(7000, deterministic=True).pack == 1


def test_a_group_of_long_heads_has_two_tiles_for_each_sm():
    """L2 alone would give groups of five, and a last one of two."""
    order = main_params(4000, dim=192, heads=(16, 16)).order
    assert order.group * order.blocks >= 1.9 * 132
