import pytest
import torch

from support.indexer import FP8, check_logits, int32, padded, paged_inputs, ragged_inputs, rare
from triton_paged_metadata import mqa_logits, paged_mqa_logits, reference

MOST = 2**31 - 1


def test_the_reference_computes_the_formula():
    q, k, scales, weights, starts, ends = ragged_inputs([0, 0], [40, 40], 40, heads=3, dim=32)
    products = torch.einsum("ihd,jd->ihj", q.double(), k.double()).clamp(min=0)
    wanted = torch.einsum("ihj,ih,j->ij", products, weights.double(), scales.double())
    assert torch.allclose(
        reference.mqa_logits(q.double(), k, scales, weights, starts, ends), wanted
    )
    fields = k.view(torch.uint8).view(2, -1), scales.view(torch.uint8).view(2, -1)
    cache = torch.cat(fields, dim=1).flip(0).view(2, 20, 1, 36)
    rest = int32([40]), int32([[1, 0]]), int32([[0, 0], [1, 0]]), 40
    wanted[0, -1] = -torch.inf
    assert torch.allclose(
        reference.paged_mqa_logits(q[None].double(), cache, weights, *rest), wanted
    )


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "page"),
    [
        (1, 64, 128, 64),
        rare(1, 8, 128, 64),
        rare(8, 1, 128, 64),
        rare(2, 64, 128, 128),
        (3, 64, 128, 32),
        rare(3, 32, 64, 16),
        (5, 9, 32, 256),
        rare(2, 20, 128, 64),
        rare(2, 128, 128, 64),
    ],
)
def test_paged(device, tokens, heads, dim, page):
    inputs = paged_inputs([700, 0, 1, 256, -5, 2, 321], tokens, heads, dim, page, device=device)
    check_logits(paged_mqa_logits, *inputs, clean=tokens % 2 == 0)


@pytest.mark.full
def test_paged_with_more_tiles_than_stages(device):
    check_logits(paged_mqa_logits, *paged_inputs([5000], heads=16, parts=2, device=device))


@pytest.mark.parametrize("clean", [rare(False), True])
def test_each_token_has_its_length(device, clean):
    lengths = [[300, 301, 302], [0, 0, 1], [600, 5, 0], [-MOST, 70, 64], [520, 0, 3]]
    check_logits(paged_mqa_logits, *paged_inputs(lengths, 3, device=device), clean=clean)


def test_runs_of_padding(device):
    lengths = [0] * 33 + [65] + [0] * 32 + [3] + [-MOST - 1] * 31 + [70, 0, 9] + [0] * 70
    check_logits(paged_mqa_logits, *paged_inputs(lengths, 2, 16, 32, device=device))


@pytest.mark.parametrize("parts", [rare(1), 2, rare(9)])
def test_the_schedule_does_not_change_the_bits(device, parts):
    inputs = paged_inputs([700, 0, 300], device=device)
    wanted = paged_mqa_logits(*inputs, clean=True)
    for lengths in ([700, 0, 300], [0, 0, 0], [0, 9000, 1], [5000, 300, 0]):
        inputs[5] = reference.get_paged_mqa_logits_metadata(int32(lengths, device), 64, parts)
        assert torch.equal(paged_mqa_logits(*inputs, clean=True), wanted)


def test_paged_values_out_of_range(device):
    q, cache, weights, _, table, schedule, _ = paged_inputs([200, 256, 250], page=32, device=device)
    table[0, 1], table[0, 2], table[2, 3] = -1, len(cache), MOST
    lengths = int32([200, MOST, 250], device)
    for width, columns in ((8, 300), (9, 230)):
        inputs = q, cache, weights, lengths, table[:, :width], schedule, columns
        check_logits(paged_mqa_logits, *inputs, clean=True)
    schedule.copy_(int32([[-7, MOST], [MOST, -MOST], [1, MOST], [-1, -1]]))
    out = torch.zeros(5, 300, device=device)
    paged_mqa_logits(q, cache, weights, lengths, table[:, :8], schedule, 290, out=out[1:4, :290])
    assert not out[0].any() and not out[4].any() and not out[:, 290:].any()


@pytest.mark.parametrize(("tokens", "page"), [(1, 64), (3, 16), rare(2, 256)])
def test_a_missing_key_has_a_logit_of_nan(device, tokens, page):
    """A page of -1, a page past the cache, a length past the table, a whole request, padding."""
    lengths = [700, 700, 1000, 768, 0]
    q, cache, *rest, table, schedule, n = paged_inputs(lengths, tokens, page=page, device=device)
    whole = paged_mqa_logits(q, cache, *rest, table, schedule, n, clean=True)
    table[0, 0], table[1, 699 // page], table[4] = -1, len(cache), -1
    missing = torch.zeros(5, tokens, n, dtype=torch.bool, device=device)
    missing[0, :, :page] = missing[1, :, 699 // page * page :] = missing[2, :, 768:] = True
    wanted = whole.masked_fill(missing.flatten(0, 1) & whole.isfinite(), torch.nan)
    inputs = q, cache, *rest, table[:, : 768 // page], schedule, n
    out = paged_mqa_logits(*inputs, out=torch.full_like(whole, -torch.inf))
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(reference.paged_mqa_logits(*inputs).isnan(), wanted.isnan())


def test_a_missing_page_after_many_tiles(device):
    inputs = paged_inputs([64 * 300], heads=16, dim=32, parts=2, device=device)
    inputs[5] = int32([[0, 0], [1, 0], [1, 0]], device)  # one part has them all
    inputs[4][0, 290] = -1
    nan = paged_mqa_logits(*inputs, clean=True).isnan().nonzero()[:, 1]
    assert nan.tolist() == list(range(290 * 64, 291 * 64))


def test_paged_strides(device):
    q, cache, weights, lengths, table, schedule, n = paged_inputs(
        [[299, 300], [64, 65]], 2, device=device
    )
    q = padded(q.transpose(1, 2).contiguous()).transpose(1, 2)
    cache = padded(cache.flatten(1), 48).unflatten(1, (64, 132)).view(FP8)
    rest = padded(weights, 3), lengths.T.contiguous().T, padded(table, 1), padded(schedule, 1), n
    out = padded(torch.empty(4, n, device=device), 2)
    check_logits(paged_mqa_logits, q, cache, *rest, clean=True, out=out)


def test_pages_past_32_bit_offsets(device):
    q, cache, *rest = paged_inputs([100], device=device)
    stride = 2**30 + 16
    pool = torch.empty(len(cache) * stride, dtype=torch.uint8, device=device)  # barely touched
    far = pool.as_strided(cache.shape, (stride, *cache.stride()[1:])).copy_(cache)
    assert (rest[2][0, :2] >= 2).any()
    check_logits(paged_mqa_logits, q, far, *rest)


def test_empty_calls(device):
    q, cache, weights, lengths, table, schedule, _ = paged_inputs([5, 7], device=device)
    none = paged_mqa_logits(q[:0], cache, weights[:0], lengths[:0], table[:0], schedule, 9)
    assert none.shape == (0, 9)
    assert paged_mqa_logits(q[:, :0], cache, weights[:0], lengths, table, schedule, 9).numel() == 0
    assert paged_mqa_logits(q, cache, weights, lengths, table, schedule, 0).shape == (2, 0)
    check_logits(
        paged_mqa_logits, q, cache, weights, lengths, table[:, :0], schedule, 9, clean=True
    )
    check_logits(paged_mqa_logits, q, cache[:0], weights, lengths, table, schedule, 9)
    check_logits(mqa_logits, *ragged_inputs([0], [4], 0, device=device), max_keys=3, clean=True)
    assert mqa_logits(*ragged_inputs([], [], 8, device=device), clean=True).shape == (0, 8)


@pytest.mark.parametrize(
    ("heads", "dim"),
    [(64, 128), rare(32, 64), rare(8, 32), (20, 64), rare(128, 128), rare(40, 32), rare(70, 64)],
)
@pytest.mark.parametrize("max_keys", [None, 330])
def test_ragged(device, heads, dim, max_keys):
    starts = [3, 3, 3, 400, 400, 400, 400, 900, 7]
    ends = [298, 299, 300, 401, 400, 720, 17, 1000, 8]
    inputs = ragged_inputs(starts, ends, 1001, heads, dim, device)
    check_logits(mqa_logits, *inputs, max_keys=max_keys, clean=heads > 20)


@pytest.mark.parametrize("max_keys", [None, 100, 5000])
@pytest.mark.parametrize("heads", [32, 64])
def test_ragged_values_out_of_range(device, heads, max_keys):
    starts, ends = [-5, -MOST - 1, 250, MOST, 20, 0], [50, MOST, 999, MOST, -MOST - 1, 300]
    inputs = ragged_inputs(starts, ends, 300, heads, device=device)
    check_logits(mqa_logits, *inputs, max_keys=max_keys, clean=True)


@pytest.mark.parametrize("max_keys", [None, 80])
def test_a_range_that_leaves_the_keys_is_nan(device, max_keys):
    inputs = ragged_inputs([-5, 10, 90, 200, 0], [50, 60, 120, 200, -1], 100, device=device)
    counts = [55, 0, 30, 0, 0] if max_keys else [50, 0, 10, 0, 0]
    for function in (mqa_logits, reference.mqa_logits):
        logits = function(*inputs, max_keys=max_keys, clean=True)
        assert logits.isnan().sum(1).tolist() == counts
        assert logits.isfinite().sum(1).tolist() == [0, 50, 0, 0, 0]


@pytest.mark.parametrize("keys", [0, 1, 3000])
def test_wide_ragged_products(device, keys):
    """Their keys come by a tensor map. The most go round a program's stages several times."""
    starts, ends = [0] * 5, [keys] * 4 + [4]
    q, k, *rest = ragged_inputs(starts, ends, keys, heads=64, device=device)
    check_logits(mqa_logits, q, k, *rest, max_keys=max(keys, 3), clean=True)
    assert mqa_logits(*ragged_inputs([], [], keys, heads=64, device=device)).shape == (0, keys)


@pytest.mark.parametrize("heads", [32, 64])
def test_ragged_strides(device, heads):
    inputs = ragged_inputs([0, 5, 70], [100, 90, 200], 200, heads, device=device)
    q, k, scales, weights, *spans = inputs
    spans = torch.stack(spans, dim=1).unbind(1)
    rest = padded(k), padded(scales[:, None], 2), padded(weights, 1), *spans
    out = padded(torch.empty(3, 200, device=device), 1)
    check_logits(mqa_logits, padded(q), *rest, clean=True, out=out)


def test_nan_in_a_seen_key_reaches_its_column_alone(device):
    inputs = ragged_inputs([0], [100], 100, device=device)
    inputs[1].view(torch.uint8)[37, 5] = 0x7F
    assert mqa_logits(*inputs).isnan().nonzero().tolist() == [[0, 37]]
