"""The backward pass's choices for calls that are too large for the simulator."""

import pytest

from cute_core.runtime.gpus import Device
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill.backward import AttentionBackward
from cute_fmha_prefill.backward.plan import plan


def main_params(tokens, dim=128, arch="sm_90a", **options):
    q, k = (TensorInfo.contiguous((2, tokens, heads, dim), "bfloat16") for heads in (32, 8))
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
