import pytest
import torch

from support.interpreter import kernel_device


@pytest.fixture(params=[None, "sm_90a", "sm_100a"])
def device(request):
    """Where kernels run: on the GPU if there is one, else on the CPU in Triton's interpreter."""
    torch.manual_seed(0)
    with kernel_device(request.param) as device:
        yield device
