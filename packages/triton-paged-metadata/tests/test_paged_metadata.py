"""The schedule, and page tables from lists."""

import pytest
import torch

from support.indexer import int32, padded, rare
from triton_paged_metadata import get_paged_mqa_logits_metadata, page_table_from_csr, reference

MOST = 2**31 - 1


def listed(lengths, parts):
    entries = [[i, j] for i, n in enumerate(lengths) for j in range(-(-n // 256))]
    q, r = divmod(len(entries), parts)
    return [[*entries, [len(lengths), 0]][s * q + min(s, r)] for s in range(parts + 1)]


@pytest.mark.parametrize(
    ("lengths", "wanted"),
    [
        ([600, 0, 300], [[0, 0], [0, 2], [2, 0], [2, 1], [3, 0]]),
        ([100], [[0, 0], [1, 0], [1, 0], [1, 0], [1, 0]]),
        ([], [[0, 0]] * 5),
        ([0, -300, -MOST - 1], [[3, 0]] * 5),
        ([0, 0, 256, 257, 0], [[2, 0], [3, 0], [3, 1], [5, 0], [5, 0]]),
    ],
)
def test_known_schedules(device, lengths, wanted):
    for function in (get_paged_mqa_logits_metadata, reference.get_paged_mqa_logits_metadata):
        assert function(int32(lengths, device), 64, 4).tolist() == wanted


@pytest.mark.parametrize(
    ("batch", "parts"), [rare(64, 132), (256, 7), (257, 7), rare(4096, 5), (4353, 9), (100_000, 2)]
)
@pytest.mark.parametrize("idle", [0.2, 0.995])
def test_schedule(device, batch, parts, idle):
    lengths = torch.randint(1, 900, (batch,)).int().where(torch.rand(batch) > idle, 0)
    result = get_paged_mqa_logits_metadata(lengths.to(device), 64, parts)
    assert result.dtype == torch.int32 and result.tolist() == listed(lengths.tolist(), parts)
    assert torch.equal(result.cpu(), reference.get_paged_mqa_logits_metadata(lengths, 64, parts))


@pytest.mark.parametrize("batch", [256, 601, 4099])
def test_more_segments_than_an_int32_counts(device, batch):
    result = get_paged_mqa_logits_metadata(int32([MOST] * batch, device), 64, 2)
    assert result.tolist() == [[0, 0], [batch // 2, batch % 2 << 22], [batch, 0]]


@pytest.mark.parametrize("busy", [[], [0], [255, 256], [4095, 4096, 8191], [8199]])
def test_parts_without_work_in_a_large_batch(device, busy):
    lengths = [1 if i in busy else -1 for i in range(8200)]
    result = get_paged_mqa_logits_metadata(int32(lengths, device), 64, 3)
    assert result.tolist() == [[i, 0] for i in [*busy, *[8200] * 4][:4]]


def test_the_last_column_counts_with_any_strides(device):
    lengths = torch.randint(0, 3000, (3, 20), device=device).int()
    out = padded(lengths.new_full((6, 2), -7), 3)
    for view in (lengths, lengths.T, lengths[:, 3::5], lengths[1, :1].expand(4, 2)):
        assert get_paged_mqa_logits_metadata(view, 64, 5, out=out) is out
        assert out.tolist() == listed(view[:, -1].tolist(), 5)


def test_page_table(device):
    indptr, indices = int32([1, 3, 3, 7], device), int32([9, 4, 5, 8, 7, 6, 2, 9], device)
    for function in (page_table_from_csr, reference.page_table_from_csr):
        assert function(indptr, indices, 3).tolist() == [[4, 5, -1], [-1, -1, -1], [8, 7, 6]]
        assert function(indptr[:1], indices, 3).shape == (0, 3)
        assert function(indptr, indices, 0).shape == (3, 0)
        assert (function(indptr, indices[:0], 3) == -1).all()


def test_a_list_outside_the_indices_names_no_other_pages(device):
    indptr, indices = int32([-1, 2, 5, 9], device), int32([9, 4, 5, 8], device)
    for function in (page_table_from_csr, reference.page_table_from_csr):
        assert function(indptr, indices, 3).tolist() == [[-1] * 3, [5, 8, -1], [-1] * 3]


def test_page_table_with_strides_and_offsets_out_of_range(device):
    indptr = int32([-MOST - 1, 1500, 20, 2990, MOST, MOST, -4], device).repeat_interleave(2)[::2]
    indices = torch.randperm(6000, device=device).int()[::2]
    out = padded(indices.new_full((6, 2100), -7), 1)
    assert page_table_from_csr(indptr, indices, 2100, out=out) is out
    assert torch.equal(out, reference.page_table_from_csr(indptr, indices, 2100))
