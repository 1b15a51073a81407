"""Asynchronous copies, TMA, and distributed shared memory."""

import numpy as np
import pytest
from ptx_snippets import aligned, expect, init, kernel, only, put, wait, words

from ptxsim import TensorMap, simulate

SIGNAL = "mbarrier::complete_tx::bytes"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def dump(size):
    """Copy shared memory from 1 KiB on to this CTA's row of `out`."""
    return only(
        "eq tid, 0",
        f"""mad.wide.u32 %d0, cta, {size}, out; fence.proxy.async;
        cp.async.bulk.global.shared::cta.bulk_group [%d0], [smem+1024], {size};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
    )


def counting(*shape, dtype=np.uint16):
    return aligned(np.arange(1, np.prod(shape) + 1, dtype=dtype).reshape(shape))


def map_of(array, box, swizzle=0):
    sizes, strides = array.shape[::-1], array.strides[-2::-1]
    return TensorMap(array.ctypes.data, array.itemsize, sizes, strides, box, swizzle)


def coordinates(corner):
    moves = "".join(f"mov.u32 %r{10 + i}, {value};" for i, value in enumerate(corner))
    return moves, "{" + ", ".join(f"%r{10 + i}" for i in range(len(corner))) + "}"


def test_bulk_adds_of_several_ctas_all_count(run):
    out = aligned(np.arange(36, dtype=np.float32))
    fill = """add.u32 %r0, tid, cta; cvt.rn.f32.u32 %r0, %r0; mad.lo.u32 %r1, tid, 4, smem;
        st.shared.b32 [%r1+1024], %r0; fence.proxy.async; bar.sync 0;"""
    add = """cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [out], [smem+1024], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run(kernel(fill + only("eq tid, 0", add), threads=32, grid=3, out=out))
    assert out.tolist() == [*range(3, 128, 4), 32, 33, 34, 35]


@pytest.mark.parametrize("by_mbarrier", [False, True])
def test_cp_async_fills_with_zeros(run, by_mbarrier):
    data, out = counting(32, 4, dtype=np.uint32), words(32, 4)
    body = """
        mad.wide.u32 %d0, lane, 16, data; mad.lo.u32 %r8, lane, 16, smem;
        rem.u32 %r9, lane, 5; shl.b32 %r9, %r9, 2;
        cp.async.cg.shared.global [%r8+16], [%d0], 16, %r9;"""
    if by_mbarrier:
        body += "cp.async.mbarrier.arrive.noinc.shared.b64 [smem];" + wait("smem")
    else:
        body += "cp.async.commit_group; cp.async.wait_group 0;"
    body += "ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%r8+16];" + put("%r0", "%r1", "%r2", "%r3")
    run(kernel(init("smem", 32) + body, data=data, out=out))
    assert (out == data * (np.arange(4) < np.arange(32)[:, None] % 5)).all()


@pytest.mark.parametrize("space", ["shared::cta", "shared::cluster"])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_tma_load_swizzles_and_fills_with_zeros(run, swizzle, space):
    width = (swizzle or 48) // 2
    data, out = counting(20, 72), aligned(np.zeros((24, width), np.uint16))
    moves, corner = coordinates((56, -3))
    load = f"cp.async.bulk.tensor.2d.{space}.global.tile.{SIGNAL} [smem+1024], [map, {corner}]"
    body = init("smem", 1) + only(
        "eq tid, 0", f"{expect('smem', out.nbytes)}{moves}{load}, [smem];"
    )
    body += wait("smem") + dump(out.nbytes)
    run(kernel(body, map=map_of(data, (width, 24), swizzle), tensors=[data], out=out))
    box = np.pad(data, ((3, 1), (0, 64)))[:, 56 : 56 + width].reshape(-1, 8)
    for number, chunk in enumerate(box):
        # Within 128 bytes, chunks are permuted by the number of those 128 bytes.
        place = number ^ number // 8 % max(swizzle // 16, 1)
        assert out.reshape(-1, 8)[place].tolist() == chunk.tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_tma_round_trip_clips_at_the_edges(run, rank, dtype):
    width = 128 // np.dtype(dtype).itemsize
    data = aligned(np.random.default_rng(0).integers(1, 250, (*[3] * (rank - 1), 2 * width), dtype))
    copy = aligned(np.zeros_like(data))
    box, start = (width, *[2] * (rank - 1)), (width * 3 // 2, *[2, 1, 0, 2][: rank - 1])
    swizzle = 128 if rank > 1 else 0
    source, sink = map_of(data, box, swizzle), map_of(copy, box, swizzle)
    moves, corner = coordinates(start)
    tensor = f"cp.async.bulk.tensor.{rank}d"
    body = f"""{moves} {expect("smem", source.box_bytes)}
        cp.async.bulk.prefetch.tensor.{rank}d.L2.global.tile [source, {corner}];
        {tensor}.shared::cluster.global.tile.{SIGNAL} [smem+1024], [source, {corner}], [smem];
        {wait("smem")} {tensor}.global.shared::cta.tile.bulk_group [sink, {corner}], [smem+1024];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    body = init("smem", 1) + only("eq tid, 0", body)
    run(kernel(body, source=source, sink=sink, tensors=[data, copy]))
    inside = tuple(slice(a, a + n) for a, n in zip(start, box, strict=True))[::-1]
    expected = np.zeros_like(data)
    expected[inside] = data[inside]
    assert (copy == expected).all()


def test_a_map_may_reach_outside_its_tensor_where_no_box_goes():
    data, out = counting(4, 8), aligned(np.zeros((4, 8), np.uint16))
    layout = TensorMap(data.ctypes.data - 64, 2, (8, 4, 5), (16, 16), (8, 4, 1))
    moves, corner = coordinates((0, 1, 4))
    load = f"cp.async.bulk.tensor.3d.shared::cta.global.{SIGNAL} [smem+1024], [map, {corner}]"
    body = init("smem", 1) + only("eq tid, 0", f"{expect('smem', 64)}{moves}{load}, [smem];")
    simulate(kernel(body + wait("smem") + dump(64), map=layout, tensors=[data], out=out))
    assert out.tolist() == [*data[1:].tolist(), [0] * 8]


@pytest.mark.parametrize("with_map", [False, True])
def test_multicast_gives_each_cta_both_halves(run, with_map):
    data, out = counting(16, 64), aligned(np.zeros((4, 16, 64), np.uint16))
    form = f"shared::cluster.global{'.tile' * with_map}.{SIGNAL}.multicast::cluster [%r1+1024]"
    load = f"tensor.2d.{form}, [map, {{%r2, %r3}}]" if with_map else f"{form}, [%d1], 1024"
    start = f"""{expect("smem", 2048)}
        mov.u32 %r0, %cluster_ctarank; mad.lo.u32 %r1, %r0, 1024, smem; mov.b16 %h0, 3;
        mov.u32 %r2, 0; shl.b32 %r3, %r0, 3; mad.wide.u32 %d1, %r0, 1024, data;
        cp.async.bulk.{load}, [smem], %h0;"""
    body = init("smem", 1) + only("eq tid, 0", start) + wait("smem") + dump(2048) + CLUSTER_SYNC
    run(kernel(body, grid=4, cluster=2, map=map_of(data, (64, 8)), data=data, out=out))
    assert (out == data).all()


PEER = """
    mov.u32 %r0, %cluster_ctarank; xor.b32 %r0, %r0, 1; mapa.shared::cluster.u32 %r1, smem, %r0;
    mad.lo.u32 %r2, lane, 4, %r1; mad.lo.u32 %r3, lane, 4, smem; mad.lo.u32 %r4, cta, 100, lane;
"""
SENDERS = {
    "st": "st.shared::cluster.b32 [%r2+1024], %r4; bar.warp.sync -1;"
    + only("eq tid, 0", "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1];"),
    "st.async": only("eq tid, 0", expect("smem", 128))
    + f"st.async.shared::cluster.{SIGNAL}.b32 [%r2+1024], %r4, [%r1];",
    "bulk": "st.shared.b32 [%r3+2048], %r4; fence.proxy.async; bar.warp.sync -1;"
    + only(
        "eq tid, 0",
        expect("smem", 128)
        + f"cp.async.bulk.shared::cluster.shared::cta.{SIGNAL} "
        + "[%r1+1024], [smem+2048], 128, [%r1];",
    ),
}


@pytest.mark.parametrize("sender", SENDERS)
def test_distributed_shared_memory(run, sender):
    out = words(4, 32)
    arrival = wait("smem").replace(".parity", ".parity.acquire.cluster")
    body = init("smem", 1) + PEER + SENDERS[sender] + arrival
    body += "ld.shared.b32 %r5, [%r3+1024];" + put("%r5") + CLUSTER_SYNC
    run(kernel(body, grid=4, cluster=2, out=out))
    assert (out == np.array([[100], [0], [300], [200]]) + np.arange(32)).all()


def test_a_copy_is_still_in_flight_after_its_instruction():
    def landed_at_once(seed):
        data, out = counting(8), words(32, 1)
        start = f"cp.async.bulk.shared::cta.global.{SIGNAL} [smem+16], [data], 16, [smem];"
        peek = "mbarrier.test_wait.parity.shared.b64 %p0, [smem], 0; selp.b32 %r0, 1, 0, %p0;"
        body = init("smem", 1) + only("eq tid, 0", expect("smem", 16) + start) + peek
        simulate(kernel(body + wait("smem") + put("%r0"), data=data, out=out), seed=seed)
        return out[0, 0]

    assert sum(landed_at_once(seed) for seed in range(20)) < 10


def test_launch_control_takes_each_cluster_once():
    visits, owners = words(12), words(12)
    body = f"""{init("smem", 1)}
        setp.ne.u32 %p0, tid, 0; @%p0 ret; mov.u32 %r0, cta; mov.u32 %r1, 0; .reg .b128 response;
        work: mad.wide.u32 %d0, %r0, 4, visits; red.global.add.u32 [%d0], 1;
        mad.wide.u32 %d0, %r0, 4, owners; st.global.b32 [%d0], cta; {expect("smem", 16)}
        clusterlaunchcontrol.try_cancel.async.shared::cta.{SIGNAL}.b128 [smem+16], [smem];
        {wait("smem", "%r1")} xor.b32 %r1, %r1, 1;
        ld.shared.v2.b64 {{%d1, %d2}}, [smem+16]; mov.b128 response, {{%d1, %d2}};
        fence.proxy.async; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, response;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, response;
        @%p0 bra work;"""
    simulate(kernel(body, grid=12, target="sm_100a", visits=visits, owners=owners), sms=2)
    assert (visits == 1).all()
    assert set(owners.tolist()) == {0, 1}
