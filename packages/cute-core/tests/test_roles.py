import pytest

from cute_core.device.warp_layout import Columns, Pipe, Role, WarpLayout
from cute_core.runtime.spec import Block

LOAD, IDLE = Role("load", range(0, 1), 24), Role("idle", range(1, 4), 24)
MATH = Role("math", range(4, 12), 240)
K = Pipe("k", "load", ("math",), 2, 32768)


def test_layout_and_arrivals_follow_from_the_declaration():
    mail = Pipe("mail", "load", ("idle", "math"), 3, 48, align=16)
    warp_layout = WarpLayout("sm_90a", (LOAD, IDLE, MATH), (mail, K))
    assert warp_layout.block == Block(384, 65536 + 3 * 48 + 5 * 16)
    assert warp_layout.placements["k"][2:7] == (0, 65680, 65696, 1, 8)
    assert warp_layout.placements["mail"][2:7] == (65536, 65712, 65736, 1, 11)


ROLES = (
    Role("softmax", range(0, 8), 192, groups=2),
    Role("correction", range(8, 12), 80),
    Role("mma", range(12, 13), 48),
    Role("load", range(13, 16), 48),
)
SCORES = Pipe("scores", "mma", ("softmax",), 2, 0, alternating=True, paired=True)
TMEM = Columns("scores", 128, 2), Columns("output", 96, 2)


def pair(pipes=(SCORES,), tmem=TMEM):
    return WarpLayout("sm_100a", ROLES, pipes, tmem, cluster=2, leaders=("mma",))


def test_a_pairs_arrivals_cover_the_cluster():
    keys = Pipe("k", "load", ("mma",), 2, 1024, paired=True)
    warp_layout = pair((SCORES, keys))
    assert warp_layout.block == Block(512, 2048 + 64, cluster=2)
    assert warp_layout.placements["scores"][5:9] == (1, 8, False, True)  # one group of 4, in 2 CTAs
    assert warp_layout.placements["k"][5:9] == (6, 1, True, False)
    by_lanes = pair((SCORES._replace(lanes_read=True), keys._replace(lanes_write=True))).placements
    assert (by_lanes["scores"][5:7], by_lanes["k"][5:7]) == ((1, 256), (192, 1))


def test_tensor_memory_layout():
    assert [pair().column("scores", 1), pair().column("output", 1)] == [128, 352]
    assert [pair(tmem=t).tmem_columns for t in (TMEM, (Columns("x", 8),), ())] == [512, 32, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tmem": (*TMEM, Columns("more", 96))}, "544 columns of tensor memory"),
        ({"tmem": (TMEM[0], TMEM[0])}, "unique"),
        ({"pipes": (SCORES._replace(producer="load"),)}, "one end must be a leader"),
        ({"pipes": (SCORES._replace(stages=3),)}, "2 groups, which must divide"),
    ],
)
def test_inconsistent_pair(changes, message):
    with pytest.raises(ValueError, match=message):
        pair(**changes)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ((LOAD, MATH), "once each and in order"),
        ((LOAD, IDLE._replace(warps=range(0, 4)), MATH), "once each and in order"),
        ((LOAD, IDLE._replace(name="load"), MATH), "unique"),
        ((LOAD, IDLE, MATH._replace(warps=range(4, 10))), "whole warp groups"),
        ((LOAD, IDLE._replace(registers=32), MATH), "share a warp group"),
        ((LOAD, IDLE, MATH._replace(registers=236)), "multiple of 8"),
        ((LOAD, IDLE, MATH._replace(registers=248)), "66560 registers are needed"),
    ],
)
def test_inconsistent_roles(roles, message):
    with pytest.raises(ValueError, match=message):
        WarpLayout("sm_90a", roles, (K,))


@pytest.mark.parametrize(
    ("pipes", "message"),
    [
        ((K, K), "unique"),
        ((K._replace(producer="nobody"),), "unknown role"),
        ((K._replace(consumers=()),), "other, distinct roles"),
        ((K._replace(consumers=("load",)),), "other, distinct roles"),
        ((K._replace(stages=0),), "needs a stage"),
        ((K._replace(stage_bytes=1000),), "alignment"),
        ((K._replace(stages=8),), "262272 bytes of shared memory"),
    ],
)
def test_inconsistent_pipes(pipes, message):
    with pytest.raises(ValueError, match=message):
        WarpLayout("sm_90a", (LOAD, IDLE, MATH), pipes)
