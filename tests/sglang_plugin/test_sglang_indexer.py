"""The indexers of `dsa` and `dsv4`: SGLang's own steps, on our logits and our top-k."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa import utils as indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.layers.attention.dsv4 import indexer as v4_indexer
from sglang.srt.layers.attention.dsv4.metadata import NonPagedIndexerPlan, PagedIndexerMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang_environment import DEVICE
from sglang_runner import (
    BF16,
    FP8,
    SPARSE,
    ints,
    randn,
    start_deepseek_v4,
    start_sparse,
    without_a_gpu,
)

from cute_attention import MISSING_INDEX, reference
from cute_attention.integrations.sglang import flash_mla, top_k
from support.idle_gpu import idle_gpu

RUNS_BOTH = "CUTE runs the indexer's logits and top-k."
PAGE, K = 64, SPARSE.index_topk
#: Of three requests. A step has some of each one's last tokens.
LENGTHS = K + 700, 9, K + 2


@pytest.fixture
def usual_top_k():
    """SGLang's default, which `sglang_environment` turns off for the kit."""
    with envs.SGLANG_OPT_USE_TOPK_V2.override(True):
        yield


def test_the_indexer_gets_our_logits(log):
    start_sparse()
    assert any("leaves --dsa-decode-backend tilelang" in line for line in log())
    q, k = randn(3, 64, 128, dtype=FP8), randn(70, 128, dtype=FP8)
    weights, scales = randn(3, 64, dtype=torch.float32), randn(70, dtype=torch.float32).abs()
    starts, ends = ints(0, 0, 0), ints(70, 70, 70)
    ragged = indexer.resolve_fp8_mqa_logits_fn()(
        q, (k, scales), weights, starts, ends, clean_logits=False
    )
    expected = torch.einsum("thd,kd->thk", q.float(), k.float()).relu() * weights[..., None]
    torch.testing.assert_close(ragged, expected.sum(1) * scales, atol=0.5, rtol=1e-2)
    narrow = indexer.fp8_mqa_logits_bf16(q, (k, scales), weights, starts, ends)
    assert narrow.dtype == BF16 and torch.equal(narrow, ragged.to(BF16))

    page = torch.cat([k[:64].view(torch.uint8).flatten(), scales[:64].view(torch.uint8)])
    lengths = ints([64], [64], [64])
    schedule = indexer.resolve_paged_mqa_logits_metadata_fn()(lengths, 64, 132)
    paged = indexer.resolve_fp8_paged_mqa_logits_fn()(
        q[:, None], page.view(1, 64, 1, 132), weights, lengths, ints([0], [0], [0]), schedule, 64
    )
    torch.testing.assert_close(paged, ragged[:, :64], atol=0.5, rtol=1e-2)


class SparseStep:
    """As the backend `dsa` describes it. Outside a token's range, its logits are NaN."""

    def __init__(self, kind, dtype=torch.float32):
        torch.manual_seed(0)
        queries = (1, 1, 1) if kind == "decode" else (2, 9, 4)
        requests = ints(0, 1, 2).repeat_interleave(ints(*queries))
        ranges = (range(n - m + 1, n + 1) for n, m in zip(LENGTHS, queries, strict=True))
        self.lengths = ints(*(length for lengths in ranges for length in lengths))
        offsets = ints(0, *LENGTHS).cumsum(0).int()[requests]
        self.starts = None if kind == "decode" else offsets
        table = torch.randperm(3 * 48, device=DEVICE).view(3, -1).int()
        self.position = ints(*range(5120)) - offsets[:, None] * (kind != "decode")
        is_seen = (self.position >= 0) & (self.position < self.lengths[:, None])
        self.logits = randn(*is_seen.shape, dtype=dtype).masked_fill(~is_seen, torch.nan)
        by_position = (table[..., None] * PAGE + ints(*range(PAGE))).flatten(1)[requests]
        self.slots = (
            offsets[:, None] + ints(*range(48 * PAGE)) if kind == "gathered" else by_position
        )
        step = SimpleNamespace(
            real_page_table=table,
            page_size=PAGE,
            dsa_seqlens_expanded=self.lengths,
            cu_seqlens_q=ints(0, *queries).cumsum(0).int(),
            topk_indices_offset=offsets,
            token_to_batch_idx=requests,
            prefill_cp_sharded=False,
        )
        method = TopkTransformMethod.RAGGED if kind == "gathered" else TopkTransformMethod.PAGED
        self.metadata = DSAIndexerMetadata(step, method)

    def run(self):
        return self.metadata.topk_transform(self.logits, K, ks=self.starts)

    def wanted(self):
        lists = torch.full((len(self.logits), K), -1, dtype=torch.int32, device=DEVICE)
        for row, length in enumerate(self.lengths.tolist()):
            scores = self.logits[row][self.position[row] >= 0][:length].float()
            best = scores.argsort(descending=True, stable=True)[:K].sort().values
            lists[row, : len(best)] = self.slots[row, best]
        return lists


STEPS = [
    ("decode", torch.float32),
    ("paged", torch.float32),
    ("gathered", torch.float32),
    ("gathered", BF16),
]


@pytest.mark.parametrize(("kind", "dtype"), STEPS)
def test_a_step_gets_our_top_k(kind, dtype, usual_top_k, log):
    start_sparse("flashmla_kv")
    step = SparseStep(kind, dtype)
    assert RUNS_BOTH in log() and torch.equal(step.run(), step.wanted())


@without_a_gpu
def test_no_step_needs_another_top_k_kernel(usual_top_k, monkeypatch):
    monkeypatch.setattr(flash_mla, "has_bf16_prefill_logits", lambda: True)
    with idle_gpu("sm_90a") as loaded:
        start_sparse("flashmla_kv")
        ready = set(loaded)
        for kind, dtype in STEPS:
            SparseStep(kind, dtype).run()
    assert loaded == ready


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "gathered"])
def test_top_k_in_a_graph(kind, usual_top_k):
    start_sparse("flashmla_kv")
    step, graph = SparseStep(kind), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lists = step.run()
    step.logits.neg_()
    graph.replay()
    assert torch.equal(lists, step.wanted())


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"decode": "tilelang"}, "tilelang reads the lists"),
        ({"dsa_topk_backend": "torch"}, "--dsa-topk-backend"),
        ({"enable_hisparse": True}, "HiSparse"),
    ],
)
def test_a_top_k_that_is_left_to_sglang_is_logged(arguments, reason, usual_top_k, log):
    with mock.patch.object(top_k, "take_over_sparse") as take_over:
        start_sparse(**{"decode": "flashmla_kv"} | arguments)
    assert not take_over.called
    assert any(f"Its top-k stays SGLang's: {reason}" in line for line in log())


@pytest.mark.parametrize("page_size", [None, PAGE])
def test_locating_keeps_what_is_not_a_position(page_size):
    """Its tensors are views, and a row is longer than a program's share."""
    table = ints([5, 2, 9], [3, -1, 9])[:, :2]
    positions, out = (ints(7).repeat(2, 1100)[:, :1030] for _ in range(2))
    positions[:, -4:] = ints(-1, MISSING_INDEX, 70, 128)
    top_k.locate(positions, table, page_size, out=out)
    if page_size:
        wanted = [327, -1, MISSING_INDEX, 134, MISSING_INDEX], [199, -1, *[MISSING_INDEX] * 3]
    else:
        wanted = [12, -1, MISSING_INDEX, 75, 133], [10, -1, MISSING_INDEX, 73, 131]
    assert torch.equal(out, ints(*([row[0]] * 1025 + row for row in wanted)))
    assert (out._base[:, 1030:] == 7).all()


def c4_indexer(**attributes):
    module = object.__new__(v4_indexer.C4Indexer)
    torch.nn.Module.__init__(module)
    usual = {"layer_id": 0, "n_heads": 64, "head_dim": 128, "use_fp4_indexer": False}
    vars(module).update(usual | attributes, index_topk=8)
    return module


def c4_step(module, q, weights, keys, lengths, *, paged):
    """SGLang's own step, from the rounded queries to the chosen slots. It has one request.

    A prefill, which is not `paged`, also gets the positions.
    """
    rows, table = len(q), ints(2, 0).repeat(len(q), 1)
    cache = torch.zeros(3, 64, 132, dtype=torch.uint8, device=DEVICE)
    reference.append_indexer_cache(cache, keys, (table[0, :, None] * 64 + ints(*range(64))).ravel())
    slots, positions = torch.zeros(2, rows, 8, dtype=torch.int32, device=DEVICE)
    metadata = PagedIndexerMetadata(256, 64, table, lengths, use_topk_v2=False)
    ends = lengths * (lengths > 8)  # a token that keeps all its keys is not scored
    plan = NonPagedIndexerPlan(table[:1], lengths[-1:], 0 * lengths, ends, 128, 128, 128, rows)
    codes, scales = cache.flatten(1)[table[0]].split([64 * 128, 64 * 4], dim=1)
    backend = v4_indexer.C4IndexerBackendMixin()
    vars(backend).update(
        dsa_topk_backend=v4_indexer.DSATopKBackend.SGL_KERNEL,
        hisparse_coordinator=None,
        token_to_kv_pool=SimpleNamespace(
            get_index_k_with_scale_buffer=lambda layer_id: cache.flatten(1),
            get_index_k_scale_buffer=lambda **_: (codes.reshape(128, -1), scales.reshape(128, -1)),
        ),
        forward_metadata=SimpleNamespace(
            indexer_metadata=metadata,
            core_metadata=SimpleNamespace(
                positions=lengths,
                c4_sparse_page_indices=slots,
                c4_sparse_raw_indices=None if paged else positions,
            ),
        ),
        _forward_prepare_normal=lambda **_: (q, weights[..., None]),
        _get_nonpaged_indexer_plan=lambda **_: None if paged else plan,
    )
    backend.forward_c4_indexer(q, q, module, SimpleNamespace(forward_mode=ForwardMode.EXTEND))
    return slots, positions


def c4_inputs():
    """Small integers make every logit exact."""
    torch.manual_seed(0)
    shapes = (4, 64, 128), (4, 64), (128, 128)
    q, weights, keys = (torch.randint(-2, 3, shape, device=DEVICE).float() for shape in shapes)
    keys[:, 0] = 7  # which becomes e4m3's largest value
    return q.to(FP8), weights, keys, ints(0, 5, 70, 128)


@pytest.mark.parametrize("paged", [True, False])
def test_deepseek_v4s_indexer_gets_our_logits_and_top_k(paged, usual_top_k, log):
    module, (q, weights, keys, lengths) = c4_indexer(), c4_inputs()
    start_deepseek_v4(KVLayout.V4, KVLayout.V4, module)
    slots, positions = c4_step(module, q, weights, keys, lengths, paged=paged)
    logits = (weights[:, None].double() @ (q.double() @ keys.double().T).relu())[:, 0].float()
    assert log()[1] == RUNS_BOTH
    assert paged or torch.equal(positions, reference.topk_indices(logits, lengths, 8))
    pages = {"page_table": ints([2, 0]), "page_size": PAGE}
    assert torch.equal(slots, reference.topk_indices(logits, lengths, 8, **pages))


@without_a_gpu
def test_deepseek_v4s_indexer_needs_no_other_kernel(usual_top_k):
    module, inputs = c4_indexer(), c4_inputs()
    with idle_gpu("sm_90a") as loaded:
        start_deepseek_v4(KVLayout.V4, KVLayout.V4, module)
        ready = set(loaded)
        for paged in (True, False):
            c4_step(module, *inputs, paged=paged)
    assert loaded == ready


@without_a_gpu
def test_an_fp4_indexer_is_left_to_sglang(log):
    start_deepseek_v4(KVLayout.V4, KVLayout.V4, c4_indexer(use_fp4_indexer=True))
    assert log()[1] == "CUTE leaves the indexer to SGLang: its cache must be FP8, got FP4."
