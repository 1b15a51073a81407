"""What the compiler makes of the kernels. None of this needs a GPU."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

import triton_paged_metadata as indexer
from support import sass
from support.indexer import check_logits, int32, padded, paged_inputs, ragged_inputs, rare
from support.interpreter import kernel_device
from triton_paged_metadata import (
    _append,
    _cache,
    _csr,
    _launch,
    _logits,
    _logits_plan,
    _schedule,
    _tiles,
    _topk,
)
from triton_paged_metadata._cache_formats import CACHE_FORMATS
from triton_paged_metadata._logits_calls import Types

SHARED_BYTES = 228 << 10  # of an SM; a program takes 1 KiB more than it asks for
MX_TYPES = Types(ue8m0=True, weights=torch.bfloat16, out=torch.bfloat16)


def machine_code(spec, capability, folder):
    (cubin := folder / "kernel.cubin").write_bytes(spec.compile(capability).asm["cubin"])
    return sass.read(cubin)


def check_main_loop(spec, tile, folder):
    """Hopper's. `test_indexer_blackwell.py` has the others."""
    code = machine_code(spec, 90, folder)
    loops = (Counter(code[i].opcode for i in loop) for loop in sass.loops(code))
    opcodes = next(loop for loop in loops if sass.count(loop, "QGMMA"))
    assert tile.resident * (spec.compile(90).metadata.shared + 1024) <= SHARED_BYTES
    assert sass.count(opcodes, "LDL", "STL", "LDG.") == 0  # no spill, and no load that waits
    threads, (tokens, heads, dim) = 32 * tile.warps, spec.constants[:3]
    assert opcodes["LDGSTS.E.BYPASS.128"] == tile.keys * dim // (16 * threads)
    terms = tile.keys * tokens * heads // threads
    assert sass.count(opcodes, "FMNMX") == terms and sass.count(opcodes, "SHFL") <= 4


@pytest.mark.parametrize("types", [Types(), rare(MX_TYPES)], ids=["float32", "mx"])
@pytest.mark.parametrize(
    ("tokens", "heads", "page"),
    [(1, 64, 64), *(rare(n, h, p) for n in (2, 4) for h, p in ((8, 64), (32, 32), (64, 128)))],
)
def test_paged_loop(tmp_path, tokens, heads, page, types):
    """An assembler that doubts the order waits after each MMA, not after each product."""
    spec = _logits.planner(90).paged_spec(tokens, heads, 128, page, types)
    code, (tokens, heads, _, chunk) = machine_code(spec, 90, tmp_path), spec.constants[:4]
    loops = (Counter(code[i].opcode for i in loop) for loop in sass.loops(code))
    opcodes = next(loop for loop in loops if sass.count(loop, "QGMMA"))
    assert sass.count(opcodes, "WARPGROUP.DEPBAR") == tokens * heads // chunk
    assert sass.count(opcodes, "FMNMX") == tokens * heads // 2 and opcodes["LDS.128"] == 4
    assert not sass.count(opcodes, "LDL", "STL", "MEMBAR")
    assert sass.count(opcodes, "PRMT") <= 2  # for bf16 logits: no key is moved byte by byte
    resident = _logits_plan.fit(_tiles.SM90_PAGED, tokens, heads)[0].resident
    assert resident * (spec.compile(90).metadata.shared + 1024) <= SHARED_BYTES


@pytest.mark.parametrize("types", [Types(), rare(MX_TYPES)], ids=["float32", "mx"])
@pytest.mark.parametrize("heads", [rare(8), 32])
def test_ragged_loop(tmp_path, heads, types):
    tile = _logits_plan.fit(_tiles.SM90_RAGGED, 4, heads)[0]
    check_main_loop(_logits_plan.ragged_spec(heads, 128, types), tile, tmp_path)


@pytest.mark.parametrize("types", [Types(), rare(MX_TYPES)], ids=["float32", "mx"])
@pytest.mark.parametrize("heads", [64, rare(128)])
def test_wide_ragged_products_overlap_their_sums(tmp_path, heads, types):
    """An assembler that doubts the order waits after each of the eight MMAs."""
    spec = _logits.planner(90).ragged_spec(heads, 128, types)
    code = machine_code(spec, 90, tmp_path)
    loops = (Counter(code[i].opcode for i in loop) for loop in sass.loops(code))
    opcodes = next(loop for loop in loops if sass.count(loop, "QGMMA"))
    assert sass.count(opcodes, "QGMMA") == 8 and sass.count(opcodes, "WARPGROUP.DEPBAR") == 2
    assert not sass.count(opcodes, "LDL", "STL", "MEMBAR")
    assert 2 * (spec.compile(90).metadata.shared + 1024) <= SHARED_BYTES


@pytest.mark.full
def test_a_gpu_without_wgmma_has_logits():
    planner = _logits.planner(120)
    for spec in (planner.ragged_spec(64, 128), planner.paged_spec(1, 64, 128, 64)):
        assert "mma.sync" in spec.compile(120).asm["ptx"]


@pytest.mark.parametrize("dtype", [torch.float32, rare(torch.bfloat16)], ids=str)
@pytest.mark.parametrize("capability", [90, rare(100)])
def test_topk_keeps_its_loads_in_flight(tmp_path, capability, dtype):
    spec = _topk.topk_spec(2048, dtype)
    code = machine_code(spec, capability, tmp_path)
    opcodes = Counter(x.opcode for x in code)
    assert not sass.count(opcodes, "LDL", "STL")
    # Only this form of atomic takes the lanes of one bin together.
    assert sass.count(opcodes, "ATOMS") == opcodes["ATOMS.POPC.INC.32"] > 0
    loops = [Counter(code[i].opcode for i in loop) for loop in sass.loops(code)]
    listing = next(loop for loop in loops if loop["SHFL.BFLY"] == 5)  # it transposes 32 x 32 bits
    assert sass.count(listing, "LDG") == 32 and sass.count(listing, "BAR") == 1
    assert _topk.RESIDENT * (spec.compile(capability).metadata.shared + 1024) <= SHARED_BYTES


def test_an_early_kernel_waits_for_the_last_before_it_loads():
    paged = _logits.planner(90).paged_spec(1, 64, 128, 64)
    staged = _topk.topk_spec(2048, staged=True)
    for spec in (paged, _topk.topk_spec(2048), staged, _topk.ALL_POSITIONS):
        kernel = spec.compile(90)
        before, _ = kernel.asm["ptx"].split("griddepcontrol.wait")
        assert kernel.metadata.launch_pdl
        assert not re.search(r"(ld|st)\.global|cp\.async|launch_dependents", before)


@pytest.mark.full
def test_the_largest_k_fits_every_gpu():
    """Those of compute capability 12 give a program 99 KiB."""
    assert _topk.topk_spec(_topk.MOST_K).compile(120).metadata.shared <= 99 << 10
    assert not _topk.can_stage(2048, 120) and not _topk.can_stage(4097, 90)
    assert _topk.topk_spec(4096, staged=True).compile(90).metadata.shared + 1024 <= SHARED_BYTES


@pytest.mark.parametrize("capability", [90, 100])
def test_a_usual_schedule_is_a_short_path(tmp_path, capability):
    code = machine_code(_schedule.SPEC, capability, tmp_path)
    end = next(i for i, x in enumerate(code) if x.opcode == "EXIT" and not x.conditional)
    assert end < 200 and sum(x.opcode.startswith("LDG") for x in code[:end]) == 1


@pytest.mark.parametrize("capability", [90, 100])
def test_quantising_rounds_once(capability):
    """Through fp16, or with an approximate division, some bits would differ from PyTorch's."""
    types = torch.bfloat16, torch.int64
    latent = _append.mla_spec(CACHE_FORMATS["v32"], torch.uint8, *types)
    for spec in (_append.indexer_spec(*types, 128), latent):
        ptx = spec.compile(capability).asm["ptx"]
        assert set(re.findall(r"cvt\S*e4m3\S*", ptx)) == {"cvt.rn.satfinite.e4m3x2.f32"}
        assert set(re.findall(r"\b(?:div|rcp)\S*f32", ptx)) == {"div.rn.f32"}


@pytest.mark.parametrize("capability", [90, 100])
def test_small_kernels_stay_in_registers(tmp_path, capability):
    for spec in (_csr.SPEC, *_logits.clean_specs(torch.float32)):
        opcodes = Counter(x.opcode for x in machine_code(spec, capability, tmp_path))
        assert sass.count(opcodes, "STG") and not sass.count(opcodes, "STL", "STS", "BAR")


def test_paged_ptx():
    """The longest request has more tiles for each program than there are stages, and a gap."""
    with kernel_device("sm_90a") as device:
        inputs = paged_inputs([2100, 0, 70], heads=64, parts=2, device=device)
        inputs[4][0, 13] = -1
        check_logits(indexer.paged_mqa_logits, *inputs)


def call_everything(batch, tokens, extra, scale_format, dtype):
    lengths = [70 * batch + extra] * batch
    q, cache, weights, lengths, table, _, n = paged_inputs(lengths, tokens, heads=64)
    keys, slots = padded(torch.zeros(batch, 576).bfloat16(), extra), table[:, 0]
    indexer.append_indexer_cache(cache, keys[:, :128], slots, scale_format=scale_format)
    indexer.append_mla_cache(cache.new_zeros(9, 656), keys, slots.long())
    indexer.append_mla_cache(keys.new_zeros(9, 576), keys.split(512, dim=1), slots)
    indexer.page_table_from_csr(slots, slots, n)
    schedule = indexer.get_paged_mqa_logits_metadata(lengths, 64, batch)
    rest = padded(weights.to(dtype), extra), lengths, padded(table, extra), schedule, n
    options = {"scale_format": scale_format, "requests": lengths if batch > 16 else None}
    logits = indexer.paged_mqa_logits(q, cache, *rest, clean=True, **options)
    q, k, scales, weights, *spans = ragged_inputs([0] * batch, [n] * batch, n, heads=64)
    scales, q_scale = (scales.int(), weights.int()) if scale_format == "ue8m0" else (scales, None)
    q_scale = q_scale if extra else None
    indexer.mqa_logits(q, k, scales, weights.to(dtype), *spans, clean=True, q_scale=q_scale)
    paging = {"page_table": table, "page_size": 64} if extra else {}
    indexer.topk_indices(logits, lengths.repeat(tokens), 2048 - extra, **paging)
    indexer.topk_indices(logits.new_empty(batch, 9000 + extra), lengths, 2048)


@pytest.mark.parametrize(
    ("capability", "scale_format", "dtype"),
    [
        (90, "float32", torch.float32),
        (100, "float32", torch.float32),
        (103, "ue8m0", torch.bfloat16),
    ],
)
def test_precompile_covers_every_length_batch_and_stride(
    monkeypatch, capability, scale_format, dtype
):
    compiled, launched = set(), set()
    monkeypatch.setattr(_launch.Spec, "compile", lambda spec, _: compiled.add(spec))
    assert indexer.precompile(
        f"sm_{capability}a", scale_format=scale_format, logits_dtype=dtype
    ) == len(compiled)
    recorder = SimpleNamespace(gpu=_launch.Gpu(capability, 132), run=lambda x, *_: launched.add(x))
    monkeypatch.setattr(_launch, "stand_in", recorder)
    monkeypatch.setattr(_launch, "_plans", {})
    for batch, tokens, extra in ((1, 1, 0), (16, 2, 1), (3, 3, 16), (2, 9, 7), (17, 1, 0)):
        call_everything(batch, tokens, extra, scale_format, dtype)
    assert len(launched) >= 12 and launched <= compiled


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_another_process_finds_what_was_precompiled(tmp_path, monkeypatch, arch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # Neither is this process, in which other tests may have changed Triton's settings.
    script = f"import triton_paged_metadata as indexer; print(indexer.precompile({arch!r}))"
    counts = {int(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2)}
    assert counts == {len(list(tmp_path.glob("*/*.cubin")))}


def test_cache_keys_do_not_depend_on_the_order_of_use():
    script = """
import sys, triton, triton_paged_metadata as indexer, triton_paged_metadata._sm100.plan
import triton_paged_metadata._sm90.plan
modules = [x for name, x in sorted(sys.modules.items()) if name.startswith(indexer.__name__)]
found = [x for m in modules for x in vars(m).values() if isinstance(x, triton.JITFunction)]
kernels = [x for x in found if not x.__name__.startswith("_")]
print(*sorted(x.cache_key for x in kernels[:: int(sys.argv[1])]))
"""
    keys = [subprocess.check_output([sys.executable, "-c", script, x]) for x in ("1", "-1")]
    assert keys[0] == keys[1] and len(keys[0].split()) >= 9


@pytest.mark.slow
def test_it_imports_with_tritons_interpreter_on(monkeypatch):
    """As in engines that run on a CPU."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = "import triton_paged_metadata as x; x._logits.planner(90).ragged_spec(64, 128)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_precompile_has_the_appends_of_other_formats(monkeypatch):
    compiled, launched = set(), set()
    monkeypatch.setattr(_launch.Spec, "compile", lambda spec, _: compiled.add(spec))
    indexer.precompile("sm_90a", kv_formats=CACHE_FORMATS)
    recorder = SimpleNamespace(gpu=_launch.Gpu(90, 132), run=lambda x, *_: launched.add(x))
    monkeypatch.setattr(_launch, "stand_in", recorder)
    monkeypatch.setattr(_launch, "_plans", {})
    for name, row in CACHE_FORMATS.items():
        kv = torch.zeros(1, row.latent + row.rotary).bfloat16()
        cache = torch.zeros(1, 2, row.width, dtype=torch.uint8 if row.codes else kv.dtype)
        indexer.append_mla_cache(cache, kv, torch.zeros(1).long(), kv_format=name)
    assert len(launched) == len(CACHE_FORMATS) and launched <= compiled


def test_precompile_refuses_what_has_no_kernel():
    with pytest.raises(ValueError, match="kv_formats must be among"):
        indexer.precompile("sm_90a", kv_formats="v4")
    with pytest.raises(ValueError, match="such as 'sm_90a', got 'hopper'"):
        indexer.precompile("hopper")
    with pytest.raises(NotImplementedError, match=r"9\.0 or later, got 8\.0"):
        indexer.precompile("sm_80")
    with pytest.raises(NotImplementedError, match=r"a Triton that knows compute capability 10\.9"):
        indexer.precompile("sm_109a")
    _launch._check_target(120)


def test_a_truncated_entry_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    wanted = _csr.SPEC.compile(90).asm["cubin"]
    for name, kept in (("json", 9), ("cubin", -1), ("cubin", 0)):
        whole = (entry := next(tmp_path.glob(f"*/page_table.{name}"))).read_bytes()
        entry.write_bytes(whole[:kept])
        assert _csr.SPEC.compile(90).asm["cubin"] == wanted and entry.read_bytes() == whole
    inode = entry.stat().st_ino
    _csr.SPEC.compile(90)
    assert entry.stat().st_ino == inode  # a whole entry is left alone


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (folder := tmp_path / "file").touch()  # nothing can be made under it
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    with pytest.warns(UserWarning, match="without Triton's cache"):
        assert _cache.despite_the_cache(lambda: _csr.SPEC.compile(90)).name == "page_table"
    assert triton.knobs.cache.dir == str(folder)


def test_a_copy_works_under_another_name(tmp_path, monkeypatch):
    shutil.copytree(Path(indexer.__file__).parent, tmp_path / "vendored_indexer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "triton_paged_metadata", None)  # so that importing it fails
    import vendored_indexer

    assert vendored_indexer.topk_indices(torch.tensor([[1.0, 3, 2]]), int32([3]), 1).item() == 1
    assert ".entry page_table" in vendored_indexer._csr.SPEC.compile(90).asm["ptx"]
