"""Blackwell's logits: their PTX in the simulator, their bounds, and their machine code.

With `--full`, every test of the logits that takes a `device` runs on them too.
"""

from collections import Counter

import pytest
import torch
from triton.runtime.jit import mangle_type

from ptxsim import nominal_cycles
from support import sass
from support.indexer import FP8, check_logits, paged_inputs, ragged_inputs, rare
from support.interpreter import stand_in
from triton_paged_metadata import mqa_logits, paged_mqa_logits, reference
from triton_paged_metadata._logits_calls import Types
from triton_paged_metadata._sm100 import plan

TILE = 128  # keys
MX_TYPES = Types(ue8m0=True, weights=torch.bfloat16, out=torch.bfloat16)
SEEDS = [0, *map(rare, range(1, 4))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("arch", ["sm_100a", rare("sm_103a")])
def test_paged_rings_wrap(arch, seed):
    """One program has more tiles than stages of scales, two windows of ids, and six tasks."""
    inputs = paged_inputs([2300, 0, 70, 1, 130, 5, 64], heads=64, parts=1)
    inputs[4][0, 33] = -1
    with stand_in(arch, sms=1, seed=seed) as reports:
        check_logits(paged_mqa_logits, *inputs)
    assert reports[0].target == arch


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("arch", ["sm_100a", rare("sm_103a")])
def test_ragged_rings_wrap(arch, seed):
    """Each of two programs takes tasks in both directions, and more than it has stages of Q."""
    starts = [0] * 12 + [700] * 11
    inputs = ragged_inputs(starts, [x + 500 + 9 * i for i, x in enumerate(starts)], 1400, heads=64)
    with stand_in(arch, sms=2, seed=seed):
        check_logits(mqa_logits, *inputs)


def test_only_usual_ue8m0_bytes_are_no_float32():
    inputs = ragged_inputs([0], [8], 8, heads=64)
    words = [0x5F5F5F5F, 0x60606060, 0x9F9F9F9F, 0xA0A0A0A0, 0, 0x80000000, 0x3F3F3F3F, 0x60606061]
    inputs[2] = torch.tensor(words).int().view(torch.float32)
    with stand_in("sm_100a"):
        for function in (mqa_logits, reference.mqa_logits):
            assert function(*inputs).isnan().nonzero()[:, 1].tolist() == [1, 2]


def test_a_map_has_the_type_that_tritons_launcher_gives_it():
    box, keys = (1, 64, 128), torch.empty(3, 64, 128, dtype=FP8)
    descriptor = plan._map(keys.shape, keys.stride()[:-1], box).of(keys)
    assert mangle_type(descriptor) == plan._map_type(box)


def test_splits_fill_the_sms_but_spare_long_prompts():
    assert plan._splits(groups=1, tiles=1000, sms=148) > 130
    assert plan._splits(groups=1024, tiles=256, sms=148) == 1
    assert plan._splits(groups=150, tiles=256, sms=148) >= 4  # else two SMs would take two
    assert plan._splits(groups=0, tiles=0, sms=148) == 1


def cycles_of_a_tile(call, tiles=4):
    """Each unit's, as the difference between calls with `tiles` tiles and twice as many."""
    with stand_in("sm_100a", sms=1, count_work=True, seed=0) as reports:
        call(tiles * TILE)
        call(2 * tiles * TILE)
    cycles = nominal_cycles(reports[1].work - reports[0].work)
    print(cycles := type(cycles)(*(x / tiles for x in cycles)))
    return cycles


@pytest.mark.parametrize("heads", [64, rare(32)])
def test_prefill_is_bound_by_the_tensor_core(heads):
    """No design can need less than the MMAs' cycles. DRAM serves each key to all groups at once."""
    tokens = 256 // heads
    cycles = cycles_of_a_tile(
        lambda keys: mqa_logits(*ragged_inputs([0] * tokens, [keys] * tokens, keys, heads))
    )
    assert cycles.tensor == 2 * TILE * tokens * heads * 128 / 16384
    assert max(cycles.shared, cycles.issue) <= 1.05 * cycles.tensor


@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), rare(2, 64), rare(4, 64), rare(1, 32)])
def test_decode_is_bound_by_memory(tokens, heads):
    cycles = cycles_of_a_tile(
        lambda keys: paged_mqa_logits(*paged_inputs([keys], tokens, heads, parts=1))
    )
    assert cycles.limit == "memory"


@pytest.mark.full
def test_rows_of_one_request_read_their_keys_once():
    q, cache, weights, lengths, table, _, columns = paged_inputs([1024], 2, heads=64)
    lengths, table, schedule = lengths.repeat(2), table.repeat(2, 1), table.new_zeros(2, 2)
    inputs = q.view(2, 1, 64, 128), cache, weights, lengths, table, schedule, columns
    with stand_in("sm_100a", sms=1, count_work=True) as reports:
        check_logits(paged_mqa_logits, *inputs, requests=lengths)
    assert reports[0].work.global_bytes_read < 1.15 * 1024 * 132


def check_machine_code(spec, columns, folder):
    """`columns` are those that a warp group sums."""
    kernel = spec.compile(100)
    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    code = sass.read(cubin)
    loops = [Counter(code[i].opcode for i in loop) for loop in sass.loops(code)]
    assert kernel.metadata.shared <= 227 << 10
    for marker in ("LDTM", "UTCQMMA", "LDGSTS"):  # the innermost loops of the sums, MMA and keys
        assert not sass.count(next(x for x in loops if sass.count(x, marker)), "LDL", "STL")
    sums = next(x for x in loops if sass.count(x, "LDTM"))
    print(sums.total(), sums)
    assert sums["FFMA2"] == sass.count(sums, "FMNMX") == columns // 2
    assert sums["FADD2"] == columns // 4 + sass.count(sums, "STG")
    assert not sass.count(sums, "LDG", "SHFL")
    return sums.total()


@pytest.mark.parametrize("types", [Types(), rare(MX_TYPES)], ids=["float32", "mx"])
@pytest.mark.parametrize("heads", [64, rare(32)])
def test_ragged_machine_code(tmp_path, heads, types):
    """A scheduler has two warps that sum, and 512 cycles of MMA for a tile."""
    assert 2 * check_machine_code(plan.ragged_spec(heads, 128, types), 128, tmp_path) < 0.95 * 512


@pytest.mark.parametrize(
    ("tokens", "types"), [(1, Types()), rare(2, MX_TYPES), rare(4, Types())], ids=["1", "2", "4"]
)
def test_paged_machine_code(tmp_path, tokens, types):
    spec = plan.paged_spec(tokens, 64, 128, 64, types)
    check_machine_code(spec, 64 * max(1, tokens // 2), tmp_path)
