"""The benchmark on the CPU: tiny shapes, the reference for our kernels, and mock peers."""

import math
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    indexer_cases,
    latent_cases,
    masks,
    peers,
    report,
    sparse_step_cases,
    stack,
    timing,
)
from benchmarks.attention_cases import dense, ragged, variant
from benchmarks.batch import Batch
from benchmarks.case import Case, same_output
from benchmarks.mask_cases import masked
from benchmarks.peers import fa3, libraries, topk, trtllm, vllm_indexer
from benchmarks.serving_cases import serving
from benchmarks.serving_shapes import MLA, fp8_all, fp8_cache
from benchmarks.shape import Shape
from benchmarks.stack import Stack
from cute_attention import reference
from cute_attention.compat import deep_gemm, flash_attn_4, flash_mla, flashinfer
from support.fake_gpu import fake_gpu

SMALL = Shape(heads=6, kv_heads=2, qk_dim=64, v_dim=64)
SHAPES = {
    "decode": replace(SMALL, table_keys=256).of([1] * 3, [17, 70, 32]),
    "spec-fp8-cache": fp8_cache(SMALL).of([3] * 2, [40, 9]),
    "fp8-all": fp8_all(SMALL).of([1] * 2, [40, 9]),
    "mixed-window-sink": replace(SMALL, window=20, sink=True).of([1, 1, 90], [50, 8, 130]),
    "layers": replace(SMALL, stack=Stack(layers=3, weights=True)).of([40], [40]),
    "mla": replace(MLA, heads=4).of([2] * 2, [70, 5]),
    "sparse": replace(MLA, kind="sparse", heads=2).of([1] * 2, [2100] * 2),
    "topk": Shape("topk").of([1] * 2, [3000, 100]),
    "train": replace(SMALL, kind="train").of([24] * 2, [24] * 2),
    "train-ragged": replace(SMALL, kind="train", window=9).of([5, 30], [5, 30]),
}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(command, "_machine", lambda: {"gpu": "none"})
    monkeypatch.setattr(report, "plot", lambda *_: None)
    monkeypatch.setattr(latent_cases, "CONTEXT", 256)
    monkeypatch.setattr(latent_cases, "TOP_K", 128)
    libraries.operators.cache_clear()
    with fake_gpu(monkeypatch, command) as fake:
        yield fake
    libraries.operators.cache_clear()


@pytest.fixture
def blackwell(gpu, monkeypatch):
    """Our own `compat` modules stand in for the peers, whose signatures and layouts they have."""
    gpu.properties.major = 10
    for name in ("decode", "prefill", "mla"):
        monkeypatch.setitem(sys.modules, f"flashinfer.{name}", flashinfer)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", flash_attn_4)
    monkeypatch.setitem(sys.modules, "sgl_kernel.flash_mla", flash_mla)
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    buffers = dict.fromkeys(("workspace_buffer", "multi_ctas_kv_counter_buffer"), torch.zeros(1))
    monkeypatch.setattr(trtllm, "_buffers", lambda: buffers)
    return gpu


def raising(error):
    def make():
        raise error

    return make


def mock_case(gpu, error=0.0, **peers):
    ones = torch.ones(4)
    makers = {"fa4": lambda: partial(gpu.launch, "fa4", 30, ones), **peers}
    ours = partial(gpu.launch, "ours", 10, ones)
    return Case(1, 1, makers, ours, lambda _: error, same_output(torch.bfloat16))


@pytest.mark.parametrize("name", SHAPES)
def test_a_right_result_passes_and_a_wrong_last_row_does_not(gpu, name):
    case = serving(SHAPES[name])
    times, _ = timing.measure(replace(case, peers={}))
    assert ("ours-dense" in times) == (name in ("decode", "spec-fp8-cache", "fp8-all", "mla"))
    right, wrong = case.ours(), case.ours()
    (wrong[0] if isinstance(wrong, tuple) else wrong)[-1] = 7
    assert case.compare(right, right) == 0
    assert case.check(wrong) > 1 and case.compare(wrong, right) > 1


@pytest.mark.parametrize(
    ("name", "trains"), [*((name, False) for name in masks.SIZES), ("tree-8k", True)]
)
def test_a_mask_case_tells_right_from_wrong(gpu, name, trains):
    case = masked(masks.SIZES[name][0], tokens=300, heads=(1, 1), trains=trains)
    result = case.ours()
    assert case.check(result) <= 1 and case.compare(result, result) == 0
    assert 0 < case.flops / (3.5 if trains else 1) < 0.7 * 4 * 128 * 300**2
    (result[0] if trains else result)[-1, -1] = 7
    assert case.check(result) > 1


BOTH = {"fi-trtllm", "fa4"}
#: A case, and the peers that must agree with us in it.
ON_BLACKWELL = {
    **{name: (partial(serving, SHAPES[name]), BOTH) for name in ("layers", "mla", "sparse")},
    "decode": (partial(serving, SHAPES["decode"]), {*BOTH, "fa4-dense"}),
    "fp8-all": (partial(serving, SHAPES["fp8-all"]), {*BOTH, "fa4-dense"}),
    "fp8-cache": (
        partial(serving, SHAPES["spec-fp8-cache"]),
        {*BOTH, "fa4-dense", "fi-trtllm-q16"},
    ),
    "mixed": (partial(serving, SHAPES["mixed-window-sink"]), BOTH),
    "train": (partial(serving, SHAPES["train-ragged"]), {"fa4"}),
    "chunk": (partial(dense, 2, 9, 20, (4, 2), (192, 128), page=4), BOTH),
    "fp8": (partial(dense, 2, 20, 20, (2, 2), causal=False, fp8=True), BOTH),
    "ragged": (partial(ragged, [3, 9], [5, 9]), BOTH),
    "window": (partial(variant, "window", tokens=32), {"fa4"}),
    "softcap": (partial(variant, "softcap", tokens=32), {"fa4"}),
    "mla-pages": (partial(latent_cases.mla, [70, 5], 4, tokens=2, page=16), BOTH),
    "mla-fp8": (partial(latent_cases.mla, [70, 5], 4, fp8=True), BOTH),
    "sparse-fp8": (partial(latent_cases.sparse_decode, 2, 4, tokens=2), {"flashmla"}),
    "sparse-v4": (partial(latent_cases.deepseek_v4_decode, 2, 4), {"flashmla"}),
    "sparse-prefill": (partial(latent_cases.sparse_prefill, 3, 4, top_k=128), {*BOTH, "flashmla"}),
    "v4-prefill": (partial(latent_cases.sparse_prefill, 3, 4, width=512, top_k=64), {"flashmla"}),
    "paged-logits": (partial(indexer_cases.paged_logits, [300, 70], 2, heads=4), {"deepgemm"}),
    "ragged-logits": (partial(indexer_cases.ragged_logits, 5, 40, heads=4), {"deepgemm"}),
    "metadata": (partial(indexer_cases.indexer_metadata, 9), {"deepgemm"}),
}


@pytest.mark.parametrize("name", ON_BLACKWELL)
def test_blackwells_peers_are_asked_for_what_we_compute(blackwell, name):
    make, wanted = ON_BLACKWELL[name]
    case = make()
    assert set(case.peers) <= peers.with_settings(peers.NAMES)
    times, absent = timing.measure(replace(case, peers={x: case.peers[x] for x in wanted}))
    assert not absent and times.keys() >= {"ours", *wanted}


def test_each_kernel_of_a_sparse_step_is_checked(blackwell, monkeypatch):
    def select(logits, lengths, out, workspace, k, max_seq_len):
        out.copy_(reference.topk_indices(logits, lengths, k).flip(1))

    def to_slots(positions, table, page):
        pages = table.gather(1, positions.view(len(table), -1).clamp(min=0).long() // page)
        return (pages.view_as(positions) * page + positions % page).where(positions >= 0, -1)

    monkeypatch.setattr(sparse_step_cases, "TOP_K", 128)
    monkeypatch.setattr(topk, "operators", lambda _: SimpleNamespace(cooperative_topk=select))
    monkeypatch.setattr(vllm_indexer, "to_slots", to_slots)
    case = sparse_step_cases.sparse_step([300, 70], heads=4, tokens=2)
    times, absent = timing.measure(replace(case, peers={"flashmla": case.peers["flashmla"]}))
    assert times.keys() == {"ours", "flashmla"} and not absent
    for name in sparse_step_cases.Step._fields:
        getattr(wrong := case.ours(), name)[-1] = 7
        assert case.check(wrong) > 1
        assert name == "logits" or case.compare(wrong, case.ours()) > 1


def test_a_peer_runs_only_on_a_gpu_that_it_has_code_for(gpu, monkeypatch):
    case = partial(mock_case, gpu, **dict.fromkeys(("fa3-split", "fi-trtllm"), raising(KeyError())))
    monkeypatch.setattr(command, "CASES", {"case": case})
    every = peers.with_settings(peers.NAMES)
    assert command._result("case", every).absent.keys() == {"fa3-split"}
    gpu.properties.major = 10
    assert command._result("case", every).absent.keys() == {"fi-trtllm"}


@pytest.mark.parametrize(("l2", "weights"), [(50, 64), (126, 128)])
def test_the_weights_are_larger_than_l2(gpu, monkeypatch, l2, weights):
    gpu.properties.L2_cache_size = l2 << 20
    monkeypatch.setattr(stack, "randn", lambda *shape: 2 * math.prod(shape))
    assert stack._weights() == weights << 20


def test_an_unpaged_peer_is_compared_in_our_layout(gpu):
    case = dense(2, 20, 20, (4, 2), (64, 64))
    times, absent = timing.measure(replace(case, peers={"fa2": case.peers["fa2"]}))
    assert times.keys() == {"ours", "fa2"} and not absent


def test_only_a_peer_that_agrees_is_timed(gpu):
    case = mock_case(
        gpu,
        missing=raising(ImportError("no such module")),
        broken=raising(KeyError("a | b\nc")),
        other=lambda: partial(gpu.launch, "other", 1, torch.full((4,), 1.02)),
        nan=lambda: partial(gpu.launch, "nan", 1, torch.full((4,), math.nan)),
    )
    times, absent = timing.measure(case)
    assert times == pytest.approx({"ours": 10, "fa4": 30})
    assert absent == {
        "missing": "not installed (ImportError: no such module)",
        "broken": "refused (KeyError: 'a / b\\nc')",
        "other": "differs (the difference is 2.00 times its limit)",
        "nan": "differs (the difference is nan times its limit)",
    }


def test_we_alternate_with_one_peer_at_a_time(gpu):
    timing.measure(mock_case(gpu, slow=lambda: partial(gpu.launch, "slow", 50, torch.ones(4))))
    visit = ["ours", "fa4"] * timing.ROUNDS_A_VISIT + ["ours", "slow"] * timing.ROUNDS_A_VISIT
    assert gpu.replayed[3:] == visit * timing.VISITS  # after one replay each, for the checks


def test_a_layers_time_leaves_out_the_weights(gpu, monkeypatch):
    weights = SimpleNamespace(matmul=lambda _: gpu.launch("weights", 100))
    matrix = type("Matrix", (), {"T": None, "__getitem__": lambda *_: weights})()
    monkeypatch.setattr(stack, "randn", lambda *_: matrix)
    case = Stack(layers=4, weights=True).case(
        [1, 2, 3, 6],
        flops=0,
        bytes=0,
        peers={"peer": lambda: lambda us: gpu.launch("peer", 2 * us, us)},
        ours=lambda us: gpu.launch("ours", us, us),
        check=lambda last: abs(last - 6),
        compare=lambda theirs, ours: abs(theirs - ours),
        ours_dense=lambda us: gpu.launch("ours", 1, us),
    )
    assert timing.measure(case)[0] == pytest.approx({"ours": 3, "peer": 6, "ours-dense": 1})


def mock_fa3(q, k, v, q_v, **options):
    if q_v is not None:
        q, k = torch.cat([q_v, q], dim=-1), torch.cat([v, k], dim=-1)
    left = options["window_size_left"]
    out = reference.attention(
        *(x.float() for x in (q, k, v)),
        causal=options["is_causal"],
        window=None if left < 0 else (left, options["window_size_right"]),
        scale=options["softmax_scale"],
        sink=options["s_aux"],
        **{name: options[name] for name in ("cu_seqlens_q", "seqused_k", "page_table")},
    )
    return [out.bfloat16()]


@pytest.mark.parametrize("name", ["spec-fp8-cache", "mixed-window-sink", "mla", "sparse"])
def test_fa3_is_asked_for_what_we_compute(gpu, monkeypatch, name):
    ops = SimpleNamespace(get_scheduler_metadata=lambda **_: None, fwd=mock_fa3)
    monkeypatch.setattr(fa3, "operators", lambda _: ops)
    case = serving(SHAPES[name])
    assert case.compare(case.peers["vllm-fa3"]()(), case.ours()) <= 1


@pytest.mark.parametrize("name", ["mla", "sparse"])
def test_flashmla_is_asked_for_what_we_compute(gpu, monkeypatch, name):
    monkeypatch.setitem(sys.modules, peers.flashmla.BUILDS["vllm-flashmla"], flash_mla)
    case = serving(replace(SHAPES[name], qk_dim=512))
    assert case.compare(case.peers["vllm-flashmla"]()(), case.ours()) <= 1


def test_the_table_and_the_list_hold_the_same_pages(gpu):
    batch = Batch(SHAPES["decode"])
    rows = batch.page_list.split(batch.page_offsets.diff().tolist())
    assert batch.page_table.shape == (3, 16) and sorted(batch.page_list) == list(range(9))
    assert all(torch.equal(batch.page_table[i, : len(row)], row) for i, row in enumerate(rows))


def test_a_library_comes_from_the_folder_only_without_its_engine(gpu, monkeypatch, tmp_path):
    library, loaded = libraries.Library("mock_engine", "mock.so", "mock_engine"), []
    monkeypatch.setattr(torch.ops, "load_library", loaded.append)
    monkeypatch.setenv(libraries.FOLDER_VARIABLE, str(tmp_path))
    with pytest.raises(ImportError, match=r"BENCH_PEER_LIBRARIES has no .*mock\.so"):
        libraries.operators(library)
    (tmp_path / "mock.so").touch()
    libraries.operators(library)
    libraries.operators.cache_clear()
    monkeypatch.setitem(sys.modules, "mock_engine", SimpleNamespace())
    libraries.operators(library)
    assert loaded == [str(tmp_path / "mock.so")]


def test_a_run_outlasts_a_wrong_case_and_can_be_resumed(gpu, monkeypatch, tmp_path, capsys):
    cases = {
        "mla/wrong": partial(mock_case, gpu, error=1.5),
        "mla/right": partial(mock_case, gpu, cudnn=raising(RuntimeError("not chosen"))),
        "mixed/stopped": raising(KeyboardInterrupt()),
    }
    monkeypatch.setattr(command, "CASES", cases)
    arguments = ["--peers", "fa4", "--out", str(tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        command.main(arguments)
    _, results = report.read(tmp_path)
    assert "1.50 times its limit" in results["mla/wrong"].absent["ours"]
    assert results["mla/right"].ratio == pytest.approx(3) and not results["mla/right"].absent

    cases["mla/right"] = raising(KeyboardInterrupt())
    cases["mixed/stopped"] = partial(mock_case, gpu)
    with pytest.raises(SystemExit, match="1"):
        command.main([*arguments, "--resume"])
    printed = capsys.readouterr().out
    assert "| `mla/*` | 1 of 2 | 3.00 |" in printed and "| `mixed/*` | 1 of 1 | 3.00 |" in printed


@pytest.mark.parametrize("arguments", [["--peers", "fa4,typo"], ["decode/", "typo"]])
def test_an_unknown_name_is_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert "typo;" in capsys.readouterr().err
