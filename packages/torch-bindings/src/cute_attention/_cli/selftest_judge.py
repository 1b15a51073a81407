"""The limits that `cute-attention selftest` holds a forward result to."""

import torch
from torch import Tensor

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
#: Of the relative error, and of the LSE's error.
_LIMITS = {BF16: (5e-3, 1e-3), FP16: (1e-3, 1e-3), FP32: (1e-5, 1e-3), FP8: (4e-2, 1e-2)}
_FP8_SCORE_ERROR = 18 * 2.0**-13  # Hopper cuts a score to about 13 bits at each of its 18 steps


def judge(
    result: Tensor | tuple[Tensor, Tensor], exact: tuple[Tensor, Tensor], dtype: torch.dtype
) -> str:
    """`result` is an output, or that and its LSE."""
    out, lse = (result, None) if isinstance(result, Tensor) else result
    dtype = FP8 if dtype.itemsize == 1 else dtype
    error, (limit, lse_limit) = out.double() - exact[0], _LIMITS[dtype]
    overall = float(error.norm() / exact[0].norm())
    rows_hold = (error.norm(dim=-1) <= 3 * limit * exact[0].norm(dim=-1)).all()
    share = _FP8_SCORE_ERROR if dtype == FP8 else 0
    lse_holds = lse is None or torch.allclose(lse.double(), exact[1], atol=lse_limit, rtol=share)
    if overall <= limit and rows_hold and lse_holds:
        return f"ok, error {overall:.1e}"
    return f"WRONG: error {overall:.1e}, rows hold: {bool(rows_hold)}, LSE holds: {lse_holds}"
