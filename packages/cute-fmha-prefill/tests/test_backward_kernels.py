"""The backward kernels, through their DLPack entry point, against float64 autograd."""

import math
import random
from itertools import product

import pytest
import torch

from cute_attention import reference
from cute_core import Variant, where
from cute_fmha_prefill.backward import choose_config
from support import dlpack
from support.attention import int32, make_qkv, offsets
from support.gradients import (
    LIMITS,
    assert_gradient_close,
    check_gradients,
    gradients,
    run_kernels,
    upstream,
)
from support.variants import make_case

BF16, FP16 = torch.bfloat16, torch.float16
full = pytest.mark.full


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": (70, 20), "scale": 0.05, "deterministic": True},
        pytest.param({}, marks=full),
        pytest.param({"window": (0, 0)}, marks=full),
        pytest.param({"window": (None, 100), "deterministic": True}, marks=full),
        pytest.param({"window": (2**40, 2**40)}, marks=full),
    ],
    ids=str,
)
def test_masks(target, options):
    q, k, v = make_qkv(target, (1, 250), (1, 270), heads=(1, 1))
    check_gradients(q, k, v, upstream(q, v, through_lse=True), **options)


USUAL = [((56, 40), FP16), ((192, 128), BF16)]
DIMS = [(64, 64), (56, 40), (80, 96), (128, 128), (8, 128), (192, 128), (136, 8)]


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [pytest.param(*x, marks=() if x in USUAL else full) for x in product(DIMS, (BF16, FP16))],
    ids=str,
)
def test_head_dims(target, dims, dtype):
    q, k, v = make_qkv(target, (1, 270), (1, 273), (1, 1), dims, dtype)
    check_gradients(q, k, v, causal=True, deterministic=dtype == FP16)


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [((256, 200), BF16), *(pytest.param(x, FP16, marks=full) for x in ((256, 256), (136, 136)))],
    ids=str,
)
def test_wide_heads(target, dims, dtype):
    q, k, v = make_qkv(target, (1, 110), (1, 70), (1, 1), dims, dtype)
    check_gradients(q, k, v, deterministic=dtype == FP16)


@pytest.mark.sms(4)
@pytest.mark.parametrize(
    "dims",
    [
        pytest.param((512, 512), marks=pytest.mark.slow),
        *(pytest.param(x, marks=full) for x in ((328, 264), (512, 64), (40, 400))),
    ],
    ids=str,
)
def test_the_widest_heads_take_a_launch_for_each_half(target, dims):
    """Each launch needs its own tile counter and semaphores."""
    q, k, v = make_qkv(target, (1, 140), (1, 150), (2, 1), dims)
    check_gradients(q, k, v, causal=True, deterministic=True)


@pytest.mark.sms(2)
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize(
    "deterministic", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=full)]
)
def test_serial_steps_run_on_across_tiles_with_and_without_steps(target, deterministic):
    queries, keys = [260, 0, 130], [300, 40, 140]
    q, k, v = make_qkv(target, (sum(queries),), (sum(keys),), (1, 1), (192, 128))
    starts = {"cu_seqlens_q": offsets(queries, q), "cu_seqlens_k": offsets(keys, q)}
    check_gradients(q, k, v, causal=True, deterministic=deterministic, **starts)


@pytest.mark.sms(1)
@pytest.mark.parametrize(
    ("batch", "heads"),
    [(2, (6, 1)), pytest.param(1, (5, 1), marks=full), pytest.param(2, (6, 2), marks=full)],
    ids=str,
)
def test_grouped_heads(target, batch, heads):
    """Tiles of three heads whose results are added up, of one, and of a whole group."""
    check_gradients(*make_qkv(target, (batch, 30), (batch, 50), heads), causal=True)


@pytest.mark.parametrize("deterministic", [True, pytest.param(False, marks=full)])
def test_ragged_with_empty_rows_and_nan_wherever_nothing_looks(target, deterministic):
    queries, keys = [45, 0, 100, 9, 20], [200, 7, 31, 0, 60]
    q, k, v = make_qkv(target, (sum(queries) + 8,), (sum(keys) + 9,), heads=(1, 1))
    grad_out, grad_lse = given = upstream(q, v, through_lse=True)
    options = {"cu_seqlens_q": offsets(queries, q, 3), "cu_seqlens_k": offsets(keys, q, 5)}
    options |= {"seqused_q": int32([45, 0, 100, 9, 11], q), "window": (100, 0)}
    options |= {"seqused_k": int32([190, 7, 31, -1, 60], q), "deterministic": deterministic}
    # The margins, what is not in use, keys before the window and queries before the keys.
    idle_queries = [*range(3), *range(48, 117), *range(148, 157), *range(168, len(q))]
    idle_keys = [*range(50), *range(195, 212), *range(303, len(k))]
    q[idle_queries] = grad_out[idle_queries] = k[idle_keys] = v[idle_keys] = math.nan
    grad_lse[idle_queries] = math.nan
    found = run_kernels(q, k, v, given, **options)
    for name, idle in (("q", idle_queries), ("k", idle_keys), ("v", idle_keys)):
        assert not found[name][idle].any()
    clean = [x.nan_to_num() for x in (q, k, v, *given)]
    for name, x in check_gradients(*clean[:3], clean[3:], **options).items():
        torch.testing.assert_close(found[name], x, rtol=2**-7 * (not deterministic), atol=0)


def test_dense_queries_over_padded_keys_with_a_sink(target):
    q, k, v = make_qkv(target, (3, 20), (3, 60), heads=(2, 1))
    options = {"seqstart_k": int32([13, 0, 70], q), "seqused_k": int32([60, 9, 60], q)}
    k[0, :13] = v[0, :13] = k[1, 9:] = v[1, 9:] = k[2] = v[2] = math.nan
    sink, options["seqused_q"] = torch.tensor([5.0, 8.0]).to(q), int32([20, 20, 15], q)
    check_gradients(q, k, v, upstream(q, v, through_lse=True), sink, causal=True, **options)


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("dim", [128, *(pytest.param(x, marks=full) for x in (64, 256, 512))])
def test_a_sinks_gradient_is_free_of_the_outputs_rounding(target, dim):
    """From the 16-bit output, its error would be about 2e-3."""
    q, k, v = make_qkv(target, (110,), (170,), (2, 1), (dim, dim))
    options = {"cu_seqlens_q": offsets([90, 20], q), "cu_seqlens_k": offsets([140, 30], q)}
    sink, given = torch.tensor([6.0, 30.0], device=q.device), upstream(q, v)
    found = run_kernels(q, k, v, given, sink, causal=True, **options)["sink"]
    inputs = {"q": q.double(), "k": k.double(), "v": v.double(), "sink": sink}
    exact = gradients(reference.attention, inputs, given, causal=True, **options)["sink"]
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=0)


@full
def test_ragged_on_one_side_only(target):
    q, k, v = make_qkv(target, (100,), (2, 140))
    check_gradients(q, k, v, cu_seqlens_q=offsets([30, 70], q), deterministic=True)
    q, k, v = make_qkv(target, (2, 50), (160,))
    check_gradients(q, k, v, cu_seqlens_k=offsets([150, 10], q), causal=True)


@full
@pytest.mark.sms(4)
@pytest.mark.parametrize("seed", range(8))
def test_turns_come_round_in_random_calls(target, seed):
    """A miscounted turn, or one for a tile that no CTA has drawn, would hang a GPU."""
    pick = random.Random(seed).choice
    queries, keys = ([pick([0, 1, 79, 81, 200, 390]) for _ in range(3)] for _ in "qk")
    keys[seed % 3] = pick([641, 768])  # more tiles than the CTAs hold at a time
    q, k, v = make_qkv(target, (sum(queries) + 1,), (sum(keys),), heads=(pick([1, 2]), 1))
    options = {"cu_seqlens_q": offsets(queries, q), "cu_seqlens_k": offsets(keys, q)}
    options["window"] = pick([None, 5, 128, 300]), pick([None, 0, 0, 47, 256])
    check_gradients(q, k, v, deterministic=True, **options)


@full
@pytest.mark.parametrize("starts", [[0, 90, 0, 90], [0, 40, -1, -1], [500, -3, 2**31 - 1, 7]])
def test_any_offsets_stay_in_bounds_and_end(target, starts):
    q, k, v = make_qkv(target, (90,), (140,), heads=(1, 1))
    keys = int32([min(3 * start // 2, 2**31 - 1) for start in starts], q)
    options = {"cu_seqlens_q": int32(starts, q), "cu_seqlens_k": keys, "deterministic": True}
    grad_v = run_kernels(q, k, v, upstream(q, v), **options)["v"]
    if max(starts) <= len(q):
        assert grad_v.isfinite().all()
    else:  # keys are missing, and the rows also belong to the margin before request 0
        assert (grad_v.isnan() | (grad_v == 0)).all()


@pytest.mark.parametrize(
    ("dim", "first", "second"),
    [
        (128, (0, 70), (37, 125)),
        pytest.param(64, (0, 70), (37, 125), marks=full),
        # Two warps share a step's queries there, and a row falls to another in each request.
        pytest.param(64, (0, 128), (64, 192), marks=full),
        pytest.param(64, (64, 128), (0, 128), marks=full),
    ],
    ids=str,
)
def test_queries_that_two_requests_share_get_the_sum(target, dim, first, second):
    """Blocks of the second then have some rows that are written already, and some that are not."""
    end = second[1]
    q, k, v = make_qkv(target, (end + 5,), (60,), (4, 4), (dim, dim))
    tensors = {"out": torch.zeros_like(q), "lse": torch.full_like(q[..., 0], 5).float()}
    tensors |= {"grad_out": upstream(q, v)[0], "cu_seqlens_k": offsets([30, 0, 30], q)}

    def grad_q(*starts):
        found = dlpack.attention_backward(q, k, v, cu_seqlens_q=int32(starts, q), **tensors)
        return found["q"].double()

    apart = grad_q(*first, 0, 0) + grad_q(0, 0, *second)
    assert apart[:end].any(-1).all()
    assert_gradient_close("q", grad_q(*first, *second), apart, LIMITS[q.dtype])


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [((1, 0), (1, 9), 2), ((1, 9), (1, 0), 2), ((0, 9), (0, 9), 2), ((1, 9), (1, 9), 0)],
    ids=str,
)
def test_nothing_to_attend(target, queries, keys, heads):
    q, k, v = make_qkv(target, queries, keys, (heads, 1))
    for x in run_kernels(q, k, v, upstream(q, v), deterministic=True).values():
        assert not x.any()


def test_scores_far_below_zero_in_slices_of_a_fused_tensor(target):
    """A key past the end, which is zeros, would get an infinite weight."""
    fused = torch.cat(make_qkv(target, (1, 40), (1, 40)), dim=2)
    q, k, v = fused.split([2, 1, 1], dim=2)
    q[..., 0], k[..., 0] = 40, -40
    found = run_kernels(q, k, v, given := upstream(q, v))
    q[..., 0] = k[..., 0] = 0  # which changes no weight
    for name, x in check_gradients(q, k, v, given).items():
        error = (found[name] - x)[..., 1:].float().norm()
        assert found[name].isfinite().all()
        assert error <= 1e-2 * x.float().norm()


def distinct_runs(target, runs, deterministic):
    """The outer key blocks cancel, so what is left of the middle one depends on the order."""
    tile = choose_config(target.arch, "bfloat16", 128, 128).tile_n
    q, k, v = make_qkv(target, (1, 16), (1, 3 * tile), heads=(1, 1))
    q[..., 0], k[:, -tile:], v[:, -tile:] = 0, k[:, :tile], v[:, :tile]
    k[:, :tile, :, 0], k[:, -tile:, :, 0] = 2.0**20, -(2.0**20)
    found = (run_kernels(q, k, v, upstream(q, v), deterministic=deterministic) for _ in range(runs))
    return len(
        {torch.cat([*x.values()], dim=1).view(torch.int16).cpu().numpy().tobytes() for x in found}
    )


@pytest.mark.sms(6)
@pytest.mark.parametrize("runs", [3, pytest.param(6, marks=full)])
def test_deterministic_runs_give_the_same_bits(target, runs):
    assert distinct_runs(target, runs, deterministic=True) == 1


@full
@pytest.mark.sms(6)
def test_the_simulator_reorders_runs_that_are_not_deterministic(target):
    """Without that, the test above would show nothing."""
    if target.torch_device != "cpu":
        pytest.skip("a GPU need not change the order")
    assert distinct_runs(target, 6, deterministic=False) > 1


class Custom(Variant):
    """Every field of `at`, and a mask that leaves one row empty."""

    def __init__(self, gains):
        self.gains = gains

    def score(self, score, at):
        bent = where(score > 0, (1 + score * score).sqrt() - 1, score / 2)
        return bent * self.gains[at.head] + at.request * at.key / at.seqlen_k * at.seqlen_q / 9

    def mask(self, at):
        return ((at.key + at.head) % 3 != 0) & (at.query != 100)


@pytest.mark.parametrize(
    "name",
    [
        "custom",
        "composed",
        *(pytest.param(x, marks=full) for x in ("softcap", "alibi", "relative", "sigmoid")),
    ],
)
@pytest.mark.slow
def test_variants(target, name):
    q, k, v = make_qkv(target, (2, 70), (2, 160), heads=(2, 1))
    gains = torch.tensor([0.7, 1.2], device=q.device)
    variant = Custom(gains) if name == "custom" else make_case(name, 2, q.device).variant
    options = {"seqstart_k": int32([0, 20], q), "seqused_k": int32([30, 160], q)}
    sink = 5 * gains if name != "sigmoid" else None
    check_gradients(q, k, v, sink=sink, variant=variant, window=(50, 3), **options)
