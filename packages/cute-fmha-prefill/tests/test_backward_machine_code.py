"""What the assembler made of the backward kernels; either fault would cost speed in silence."""

from collections import Counter

import pytest

from cute_core import SoftCap
from cute_core.runtime.architectures import FIRST_OF_FAMILY
from cute_core.runtime.compiler import build
from cute_fmha_prefill import backward_kernel_specs
from support import sass

DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]

pytestmark = pytest.mark.skipif(
    not sass.find_nvdisasm(), reason="needs Triton's or CUDA's nvdisasm"
)


def every_kernel():
    for arch in FIRST_OF_FAMILY.values():
        for dims in DIMS:
            for variant in (None, SoftCap(50)):
                usual = (arch, dims, variant) == ("sm_90a", (128, 128), None)
                name = f"{arch}-{dims[0]}x{dims[1]}" + "-softcap" * bool(variant)
                marks = () if usual else pytest.mark.full
                yield pytest.param(arch, dims, variant, id=name, marks=marks)


@pytest.mark.parametrize(("arch", "dims", "variant"), list(every_kernel()))
def test_no_spills_and_products_stay_asynchronous(tmp_path, arch, dims, variant):
    shape = {"dtype": "bfloat16", "head_dim": dims[0], "value_dim": dims[1]}
    _, spec, _ = backward_kernel_specs(arch, variant=variant, **shape)
    (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
    code = sass.read(tmp_path / "kernel.cubin")
    opcodes = Counter(x.opcode for x in code)
    # An assembler that gives up on overlapping Hopper's products waits after each one.
    assert 3 * sass.count(opcodes, "WARPGROUP.DEPBAR") < sass.count(opcodes, "HGMMA", "UTCHMMA")
    rounds = [sass.usual_round(code, loop) for loop in sass.loops(code)]
    main = next(one for one in rounds if sass.count(one, "MUFU.EX2") >= 16)
    if arch == "sm_90a" and dims[0] >= 256:  # each warp group has a loop of its own
        main = sum([one for one in rounds if sass.count(one, "HGMMA")][:2], Counter())
    assert sass.count(main, "STL") == 0
    # A variant's slopes may push a constant or two out of the registers.
    assert sass.count(main, "LDL") <= (2 if variant else 0)
