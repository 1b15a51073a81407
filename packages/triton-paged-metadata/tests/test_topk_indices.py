import math

import pytest
import torch

from support.indexer import int32, padded, rare
from triton_paged_metadata import MISSING_INDEX, _launch, _tiles, _topk, reference, topk_indices

MOST, INF, NAN = 2**31 - 1, math.inf, math.nan
TILE = 8192  # a longer row is sampled


def check(logits, lengths, k, **options):
    lengths = int32(lengths, logits.device)
    out = padded(lengths.new_full((len(logits), k), -7), 3)
    assert topk_indices(logits, lengths, k, out=out, **options) is out
    assert torch.equal(out, reference.topk_indices(logits, lengths, k, **options))
    return out


def test_order_of_values(device):
    row = torch.tensor([[-0.0, 1.0, -INF, 0.0, NAN, INF, 1.0, -NAN, -1e-45, 1e-45]], device=device)
    ranking = [4, 7, 5, 1, 6, 9, 0, 3, 8, 2]
    for k in range(1, 12):
        wanted = [MISSING_INDEX if i in (4, 7) and k < 10 else i for i in sorted(ranking[:k])]
        assert check(row, [10], k)[0].tolist() == [*wanted, -1][:k]


@pytest.mark.parametrize("k", [rare(1), rare(100), rare(512), 2048, rare(3000), rare(8192)])
def test_lengths(device, k):
    room = max(TILE, 2 << (k - 1).bit_length())
    lengths = [0, -3, k - 1, k, k + 1, room - 1, room, room + 1, 32768, 40001]
    logits = torch.randn(len(lengths), 40003, device=device)
    logits[torch.arange(40003, device=device) >= int32(lengths, device)[:, None]] = NAN
    chosen = check(logits, lengths, k)[-1].long()
    assert torch.equal(logits[-1, chosen].sort().values, logits[-1, :40001].topk(k).values.flip(0))


def every(step, value):
    return lambda x: x.where(torch.arange(x.shape[1], device=x.device) % step != 0, value + 0 * x)


ROWS = {
    "equal": torch.zeros_like,
    "rising": lambda x: x.sort().values,
    "falling": lambda x: x.sort(descending=True).values,
    "negative": lambda x: -x.exp(),
    "few values": torch.round,
    "some ties": lambda x: (x * 20).round(),
    "mostly zero": lambda x: (x - 2.5).relu() * x.sign(),
    "mostly masked": lambda x: x.where(x > 2.5, -INF),
    "all masked": lambda x: torch.full_like(x, -INF),
    "some NaN": lambda x: x.where(x.abs() < 3, x.sign() * NAN),
    "infinite": lambda x: (x * INF).where(x < 2, NAN),
    "offset": lambda x: x + 1000,
    "mostly NaN": lambda x: x.where(x > 1, NAN),
    "all bits": lambda x: torch.randint_like(x, -MOST, MOST, dtype=torch.int32).view(torch.float32),
    "subnormal": lambda x: x * 1e-42,
    "periodic": lambda x: x + 9 * (torch.arange(x.shape[1], device=x.device) % 4 == 0),
    "periodic ties": every(8, 9.0),
}


@pytest.mark.parametrize(
    "kind",
    ["few values", "some NaN", *map(rare, ["negative", "subnormal", "all bits", "infinite"])],
)
def test_bf16(device, kind):
    logits, lengths = ROWS[kind](torch.randn(3, 9000, device=device)).bfloat16(), [9000, 1000, 70]
    chosen = check(padded(logits, 1), lengths, 500)
    assert torch.equal(chosen, reference.topk_indices(logits.float(), int32(lengths, device), 500))


USUAL = "equal", "rising", "some ties", "mostly zero", "mostly masked", "some NaN", "all bits"


@pytest.mark.parametrize("kind", [x if x in USUAL else rare(x) for x in ROWS])
@pytest.mark.parametrize("columns", [9000, rare(9001)], ids=["staged", "unaligned"])
def test_kinds_of_row(device, kind, columns):
    """Those with heavy ties overflow the list."""
    check(ROWS[kind](torch.randn(2, columns, device=device)), [9000, 1000], 500)


def is_staged(logits, k):
    plan = _topk._plan(True, logits, int32([0] * len(logits), logits.device), k, *[None] * 4)
    return plan.launches[0]._spec.constants[1]


@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [
        (33001, 2048, torch.float32),
        *(rare(n, 2048, torch.float32) for n in (TILE + 1, 16384, 16385, 65535)),
        rare(50001, 4096, torch.float32),
        *(rare(n, 2048, torch.bfloat16) for n in (9001, 50003)),
    ],
    ids=str,
)
def test_a_staged_row(device, length, k, dtype):
    """The longer ones go round the ring. Copies end at 16 bytes, among NaNs that must not count."""
    logits = torch.randn(1, length + -length % 8, device=device).to(dtype)
    logits[:, length:] = NAN
    assert is_staged(logits, k)
    check(logits, [length], k)


@pytest.mark.full
def test_a_floor_of_zero_keeps_both_zeros(device):
    """The zeros fit the list, and the k-th is among them."""
    x = torch.randn(1, 12000, device=device)
    check(torch.where((x > -0.1) & (x < 1.5), (x - 0.5).sign() * 0, x), [12000], 2048)


def test_an_unaligned_row_is_not_staged(device):
    logits = torch.randn(1, 9004, device=device)
    assert is_staged(logits[:, :9000], 500) and not is_staged(logits[:, :9001], 500)
    check(logits[:, 1:9001], [9000], 500)


@pytest.mark.parametrize("shift", [9, -9], ids=["too few", "too many"])
def test_a_misleading_sample(device, shift):
    """It is 128 runs of 16 columns, from one end of the row to the other."""
    column = torch.arange(16 + 127 * 100, device=device)
    logits = torch.randn(1, len(column), device=device) + shift * (column % 100 < 16)
    check(logits, [len(column)], 2048)


@pytest.fixture
def in_parts(device, monkeypatch):
    """Two rows have five parts each, if they are longer than a tile."""
    tile = _tiles.TOPK[90]._replace(longest_whole=TILE)
    monkeypatch.setattr(_tiles, "TOPK", dict.fromkeys(_tiles.TOPK, tile))
    real = _launch.gpu_of(torch.device(device))
    monkeypatch.setattr(_topk, "gpu_of", lambda _: real._replace(sms=10))
    monkeypatch.setattr(_launch, "_plans", {})


@pytest.mark.usefixtures("in_parts")
@pytest.mark.parametrize("kind", ["rising", *map(rare, ["equal", "some NaN", "some ties"])])
@pytest.mark.parametrize(
    "lengths", [[16389, 700], rare([11000, MOST]), rare([30000, 8193])], ids=str
)
def test_rows_in_parts(device, kind, lengths):
    """The last part may be shorter than a window, or empty. One part may have every winner."""
    logits, starts = ROWS[kind](torch.randn(2, 30003, device=device)), int32([3, 1], device)
    assert len(_topk._plan(True, logits, starts, 600, starts, None, None, None).launches) == 2
    check(logits, lengths, 600, starts=starts)


@pytest.mark.full
@pytest.mark.usefixtures("in_parts")
@pytest.mark.parametrize("kind", ["rising", "equal", "some NaN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_staged_rows_in_parts(device, kind, dtype):
    logits = ROWS[kind](torch.randn(2, 16392, device=device)).to(dtype)
    assert is_staged(logits, 600)
    check(logits, [16389, 8193], 600)


@pytest.mark.full
def test_a_row_whose_sample_has_layers(device):
    check(torch.randn(1, 2**20 + 77, device=device), [2**20 + 77], 2048)


def test_starts(device):
    starts = int32([1, 3000, 4990, -4, MOST, 77, 5000], device)
    logits = padded(torch.randn(7, 5000, device=device), 1)
    starts = padded(starts[:, None])[:, 0]
    chosen = check(logits, [4000, MOST, 11, 2000, 5, -MOST - 1, 9], 64, starts=starts)
    assert (chosen[0] >= 0).all() and (chosen[5] == -1).all()
    assert (chosen[[1, 2, 3, 4, 6]] == MISSING_INDEX).all()  # their ranges leave the logits
    chosen = check(logits, [4999, 2000, 10, 0, 0, 4923, 0], 64, starts=starts)
    assert (chosen >= 0).sum(1).tolist() == [64, 64, 10, 0, 0, 64, 0] and chosen.min() == -1


@pytest.mark.parametrize("page", [rare(1), 48, rare(64)])
def test_slots(device, page):
    logits, lengths = torch.randn(6, 3000, device=device), [[2999, 3000], [40, 41], [2000, 900]]
    logits[4] = 0
    table = padded(torch.randperm(9000, device=device).int().view(3, -1))
    slots = check(logits, lengths, 50, page_table=table, page_size=page)
    positions = check(logits, int32(lengths).T.contiguous().T, 50)
    wanted = table.repeat_interleave(2, 0).gather(1, positions.clamp(min=0).long() // page)
    assert torch.equal(slots, (wanted * page + positions % page).where(positions >= 0, -1))


def test_logits_no_wider_than_k(device):
    """Without starts or a table they have a kernel of their own."""
    logits, lengths = torch.randn(5, 2100, device=device), [2100, 0, 70, -4, 2101]
    logits[2, 33] = NAN
    for k in (2100, 2500):
        for shaped in (lengths, [[n] for n in lengths]):
            chosen = check(logits, shaped, k)
            assert (chosen >= 0).sum(1).tolist() == [2100, 0, 70, 0, 0]
            assert (chosen[4] == MISSING_INDEX).all()
    strided = padded(int32(lengths, device)[:, None])[:, 0]
    assert torch.equal(topk_indices(logits, strided, 2500), chosen)
    assert torch.equal(check(logits[:4], [lengths[:2], lengths[2:4]], 2500), chosen[:4])
    assert (check(logits, lengths, 2500, starts=int32([1] * 5, device))[0] == MISSING_INDEX).all()


def test_positions_without_a_slot(device):
    logits, table = torch.zeros(1, 12, device=device), int32([[3, -1, 2**30, 2**30 - 1]], device)
    slots = check(logits, [12], 10, page_table=table, page_size=2)
    assert slots.tolist() == [[6, 7, *[MISSING_INDEX] * 4, MOST - 1, MOST, *[MISSING_INDEX] * 2]]
    assert (check(logits, [12], 10, page_table=table[:, :0], page_size=2) == MISSING_INDEX).all()


@pytest.mark.parametrize("length", [40, 900, 9000])
def test_a_nan_never_becomes_a_slot(device, length):
    """In a row that is kept whole, one that fits the registers, and a longer one."""
    logits, table = torch.randn(2, 9000, device=device), int32([range(150)], device)
    logits[0, 33] = NAN
    slots = check(logits, [length] * 2, 64, page_table=table, page_size=64)
    assert (slots == MISSING_INDEX).sum(1).tolist() == [1, 0] and 33 not in slots[0]


@pytest.mark.full  # 8 GiB of addresses
def test_rows_past_32_bit_offsets(device):
    logits = torch.empty(2**31 + 2000, device=device).as_strided((3, 2000), (2**30, 1))
    check(logits.copy_(torch.randn(3, 2000)), [2000] * 3, 8)


def test_empty_calls(device):
    assert check(torch.zeros(0, 9, device=device), [], 4).shape == (0, 4)
    assert check(torch.zeros(2, 9, device=device), [9, 9], 0).shape == (2, 0)
    assert (check(torch.zeros(2, 0, device=device), [0, 0], 4) == -1).all()
