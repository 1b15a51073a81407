"""Our Blackwell kernels' bounds are held to the peers', and the method to times on an H100."""

from collections import Counter
from dataclasses import replace

import pytest

from bounds.cases import BLACKWELL, HOPPER
from bounds.estimates import estimated_peers
from bounds.ours import our_bound
from bounds.problem import Problem, sliced
from bounds.records import DOCS, OURS, measured_microseconds, read_bounds
from bounds.tables import is_loss, with_tables
from ptxsim import Work
from ptxsim.rates import B200

#: The cases that miss the target, and the bound in microseconds that each may not exceed.
LOSSES = {"mla/fp8-cache-h64": 52.3, "sparse/v4-h64": 51.2}
#: What CI simulates.
SLOW = "prefill/d128-4k-full", "mla/h128", "indexer/ragged-h64"

RECORDED = read_bounds()


def cases(names):
    return [
        pytest.param(x, marks=pytest.mark.slow if x in SLOW else pytest.mark.full) for x in names
    ]


def check_target(name, ours):
    libraries = RECORDED[name] | {OURS: ours}
    if name in LOSSES:
        assert ours.microseconds <= 1.01 * LOSSES[name], ours
        assert is_loss(libraries), "no longer a loss: take it out of LOSSES, and record it"
    else:
        assert not is_loss(libraries), libraries


@pytest.mark.parametrize("name", cases(BLACKWELL))
def test_our_bound_is_within_5_percent_of_the_best_peers_or_is_memorys(name):
    check_target(name, our_bound(name))


@pytest.mark.parametrize("name", cases(HOPPER))
def test_a_bound_on_hopper_is_under_the_measured_time(name):
    assert our_bound(name).microseconds <= measured_microseconds(name)


def test_the_record_meets_the_same_targets():
    assert list(RECORDED) == [*BLACKWELL, *HOPPER]
    for name, case in BLACKWELL.items():
        check_target(name, RECORDED[name][OURS])
        for library, bound in estimated_peers(case.whole).items():
            assert RECORDED[name][library].units == pytest.approx(bound.units, abs=0.1)
    for name in HOPPER:
        assert RECORDED[name][OURS].microseconds <= measured_microseconds(name)


def test_the_docs_show_the_record():
    page = (DOCS / "bounds.md").read_text()
    assert page == with_tables(page, RECORDED), "run `nox -s bounds -- --ours --record`"


#: The slice is 1/256 of the scores, but 1/32 of the keys.
UNMASKED = sliced(
    Problem("forward", 4, 4096, 4096, heads=8, kv_heads=8, causal=False),
    requests=1,
    queries=512,
    heads=1,
    kv_heads=1,
)
Q_BYTES, KV_BYTES = 512 * 128 * 2, 4096 * 256 * 2  # of that slice
LEAST_WORK = Work(
    tensor_flops=Counter({("tcgen05", "bf16"): 4 * 512 * 4096 * 128}),
    dram_bytes_read=Q_BYTES + KV_BYTES,
    dram_bytes_written=Q_BYTES,
)


def test_the_least_work_gives_the_roofline():
    bound = UNMASKED.bound(LEAST_WORK, B200)
    assert bound.limit == "tensor"
    assert bound.microseconds == pytest.approx(4 * 32 * 4096**2 * 128 / (148 * 8192 * 1.9e3))
    inputs = 3 * 32 * 4096 * 128 * 2  # the output fits L2
    assert bound.units.memory == pytest.approx(inputs / 8e6)


def test_writes_beyond_l2_reach_dram():
    small_l2 = replace(B200, l2_bytes=1 << 20)
    tensors = 4 * 32 * 4096 * 128 * 2
    memory = UNMASKED.bound(LEAST_WORK, small_l2).units.memory
    assert memory == pytest.approx((tensors - small_l2.l2_bytes) / 8e6)


def test_the_terms_are_those_of_the_busiest_unit():
    wavefronts = Counter({"st": 100_000, "ld": 300_000})
    bound = UNMASKED.bound(replace(LEAST_WORK, shared_wavefronts=wavefronts), B200)
    assert bound.limit == "shared"
    assert list(bound.terms) == ["ld", "st"]
    assert bound.terms["ld"] == pytest.approx(0.75 * bound.microseconds)


@pytest.mark.parametrize("lacking", [{"tensor_flops": Counter()}, {"dram_bytes_read": Q_BYTES}])
def test_a_run_that_skipped_work_gives_no_bound(lacking):
    with pytest.raises(AssertionError, match=r"cannot have solved|were not read"):
        UNMASKED.bound(replace(LEAST_WORK, **lacking), B200)
