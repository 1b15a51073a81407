"""The project's kernels give the same results in the simulator as on the GPU, to rounding."""

import pytest
import torch

from cute_attention import attention
from cute_core.runtime.gpus import get_device
from cute_core.runtime.launch import hooked
from ptxsim.hook import SimulatedGpu
from support.attention import choose_tiles

# The two differ in the order of sums and in exp2's last bit. That now and then flips the rounding
# of a weight or of a result, so few elements differ, and those by about one unit in the last place.
EPSILON = {torch.bfloat16: 2**-8, torch.float16: 2**-11}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dims", "dtype", "ragged", "options"),
    [
        ((64, 64), torch.float16, False, {}),
        ((96, 96), torch.bfloat16, True, {"window": (150, 40)}),
        ((128, 128), torch.bfloat16, False, {"causal": True}),
        ((128, 128), torch.float16, True, {"causal": True}),
        ((192, 128), torch.bfloat16, True, {}),
        ((256, 256), torch.bfloat16, False, {"causal": True}),
    ],
    ids=str,
)
def test_prefill(confirmed_forms, dims, dtype, ragged, options):
    generator = torch.Generator().manual_seed(0)
    queries, keys = ((230,), (600,)) if ragged else ((2, 115), (2, 300))
    shapes = [(*queries, 4, dims[0]), (*keys, 2, dims[0]), (*keys, 2, dims[1])]
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    offsets = {"cu_seqlens_q": [0, 1, 230], "cu_seqlens_k": [0, 333, 600]} if ragged else {}

    def attend(device):
        lengths = {name: torch.tensor(x, device=device).int() for name, x in offsets.items()}
        results = attention(*(x.to(device) for x in tensors), return_lse=True, **lengths, **options)
        return [x.cpu().double() for x in results]

    real, real_lse = attend("cuda")
    gpu = SimulatedGpu(get_device(0).arch)
    with hooked(gpu):
        out, lse = attend("cpu")
    assert gpu.launches
    distance = ((out - real).norm() / real.norm()).item()
    print(f"relative distance {distance:.1e}, equal bits {(out == real).double().mean():.2%}")
    assert distance <= EPSILON[dtype] / 8
    assert ((out - real).abs() <= 2 * EPSILON[dtype] * real.abs().amax(-1, keepdim=True)).all()
    torch.testing.assert_close(lse, real_lse, atol=1e-5, rtol=1e-6)
    confirmed_forms.update(*(report.executed_forms for report in gpu.reports))


@pytest.fixture(autouse=True, params=["short", "tall"])
def same_plan(request, monkeypatch):
    """Splits and tiles depend on the number of SMs, and change how weights are rounded."""
    choose_tiles(monkeypatch, request.param == "tall")
