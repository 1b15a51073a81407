"""What the assembler made of the kernel; either fault here would cost speed in silence."""

import itertools
from collections import Counter

import numpy as np
import pytest

from cute_core import Variant
from cute_core.runtime.architectures import FIRST_OF_FAMILY
from cute_core.runtime.compiler import build
from cute_fmha_prefill import BlockMask, kernel_specs
from cute_fmha_prefill.decode import decode_specs
from cute_fmha_prefill.forward import HEAD_DIMS
from cute_fmha_prefill.forward.spec import FmhaForward, kernel_spec
from support import sass

USUAL = {(128, 128)}


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not sass.find_nvdisasm(), reason="needs Triton's or CUDA's nvdisasm"),
]


def attention_specs(arch, **shape):
    return [spec for spec in kernel_specs(arch, **shape) if isinstance(spec, FmhaForward)]


def every_kernel():
    for arch, dims in itertools.product(
        FIRST_OF_FAMILY.values(), itertools.product(HEAD_DIMS, repeat=2)
    ):
        for dtype in ("bfloat16", "float16"):
            for spec in attention_specs(arch, dtype=dtype, head_dim=dims[0], value_dim=dims[1]):
                config = spec.config
                is_plain = config.ragged and not config.paged and dtype == "bfloat16"
                usual = dims in USUAL and is_plain
                name = f"{arch}-{dtype}-{dims[0]}x{dims[1]}-{config.ragged=}-{config.ctas=}"
                name += (
                    f"-{config.tile_m}x{config.tile_n}"
                    + "-paged" * config.paged
                    + "-split" * config.split_kv
                )
                name += "-gathers" * config.gathers + "-invariant" * config.invariant
                yield pytest.param(spec, id=name, marks=() if usual else pytest.mark.full)


@pytest.mark.parametrize("spec", list(every_kernel()))
def test_no_spills_and_products_stay_asynchronous(tmp_path, spec):
    (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
    code = sass.read(tmp_path / "kernel.cubin")
    opcodes = Counter(x.opcode for x in code)
    # The compiler may move reads of lengths, but they must follow the wait for the last kernel.
    assert next(x.opcode for x in code if x.opcode.startswith(("LDG", "ACQBULK"))) == "ACQBULK"
    # An assembler that gives up on overlapping Hopper's products waits after each one.
    assert 3 * sass.count(opcodes, "WARPGROUP.DEPBAR") < sass.count(opcodes, "HGMMA", "UTCHMMA")
    config = spec.config
    is_tight = spec.arch == "sm_90a" and (config.paged or (config.ragged and config.tile_m == 192))
    if is_tight or config.invariant:  # some warp may spill between tiles
        rounds = (sass.usual_round(code, loop) for loop in sass.loops(code))
        main = next(one for one in rounds if sass.count(one, "MUFU.EX2") >= 32)
        assert sass.count(main, "STL", "LDL") == 0
        if not is_tight:  # the fold's five stores, and one register of the softmax
            assert sass.count(opcodes, "STL") <= 5 + 1
        return
    # The only local memory is the segment sum of very long rows, four words at a time.
    if spec.arch == "sm_90a":  # an output, and two rows' sums and maxima
        stores = loads = (config.v_dim // 2 + 4) // 4
    else:  # 16 channels and a factor are taken and given back, and the factor is rescaled
        stores, loads = 4 + 2, 2 * 4 + 3
    assert (sass.count(opcodes, "STL"), sass.count(opcodes, "LDL")) == (stores, loads)


@pytest.mark.full
@pytest.mark.parametrize("dim", [128, 192, 256, 512])
def test_fp8_products_stay_asynchronous(tmp_path, dim):
    for spec in attention_specs("sm_90a", dtype="float8_e4m3fn", head_dim=dim):
        (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
        opcodes = Counter(x.opcode for x in sass.read(tmp_path / "kernel.cubin"))
        assert 3 * sass.count(opcodes, "WARPGROUP.DEPBAR") < sass.count(opcodes, "QGMMA")


@pytest.mark.full
@pytest.mark.parametrize("has_lse", [False, True])
def test_the_large_fp8_tile_does_not_spill_in_its_usual_round(tmp_path, has_lse):
    shape = "sm_90a", "float8_e4m3fn", 128, 128
    spec = kernel_spec(*shape, ragged=False, large_tile_m=True, has_lse=has_lse)
    (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
    code = sass.read(tmp_path / "kernel.cubin")
    rounds = (sass.usual_round(code, loop) for loop in sass.loops(code))
    main = next(one for one in rounds if sass.count(one, "MUFU.EX2") >= 32)
    scores = sass.count(main, "MUFU.EX2")
    assert sass.count(main, "STL", "LDL") == 0
    assert sass.count(main, "VIMNMX3") == scores // 2
    assert (sass.count(main, "FADD") >= scores) == has_lse


class Documents(Variant):
    def __init__(self):
        self.ids = np.zeros(1, np.int32)

    def mask(self, at):
        return (self.ids[at.query] == self.ids[at.key]) & (at.key <= at.query)


@pytest.mark.full
@pytest.mark.parametrize("arch", FIRST_OF_FAMILY.values())
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_full_block_neither_spills_nor_asks_the_predicate(tmp_path, arch, dim):
    mask = BlockMask(predicate=Documents())
    specs = attention_specs(arch, dtype="bfloat16", head_dim=dim, block_mask=mask)
    for spec in (x for x in specs if not x.config.gathers):
        (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
        code = sass.read(tmp_path / "kernel.cubin")
        opcodes = Counter(x.opcode for x in code)
        assert 3 * sass.count(opcodes, "WARPGROUP.DEPBAR") < sass.count(opcodes, "HGMMA", "UTCHMMA")
        rounds = (sass.usual_round(code, loop) for loop in sass.loops(code))
        main = next(one for one in rounds if sass.count(one, "MUFU.EX2") >= 32)
        assert sass.count(main, "STL", "LDL") == 0
        assert sass.count(main, "LDG") <= 1  # the list's entry


def decode_kernels():
    shapes = itertools.product(
        FIRST_OF_FAMILY.values(), [64, 128, 192, 256, 512], ["bfloat16", "float8_e4m3fn"]
    )
    for arch, dim, kv_dtype in shapes:
        for spec in decode_specs(arch, "bfloat16", dim, dim, kv_dtype=kv_dtype):
            name = f"{arch}-{kv_dtype}-{dim}-{spec.config.tile_m}"
            usual = name == "sm_90a-bfloat16-128-32"
            yield pytest.param(spec, id=name, marks=() if usual else pytest.mark.full)


@pytest.mark.parametrize("spec", list(decode_kernels()))
def test_the_decode_loop_does_not_spill(tmp_path, spec):
    (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
    code = sass.read(tmp_path / "kernel.cubin")
    assert next(x.opcode for x in code if x.opcode.startswith(("LDG", "ACQBULK"))) == "ACQBULK"
    loops = (Counter(code[i].opcode for i in loop) for loop in sass.loops(code))
    assert sass.count(next(x for x in loops if sass.count(x, "HMMA")), "STL", "LDL") == 0
