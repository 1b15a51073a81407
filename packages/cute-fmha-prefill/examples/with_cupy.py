"""Causal attention on CuPy arrays, with no PyTorch. It needs a GPU and `cupy-cuda13x`."""

import sys

import cupy
import numpy as np

from cute_fmha_prefill import attention

TOKENS, HEADS, DIM = 200, 2, 128


def expected(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = np.einsum("bihd,bjhd->bhij", q, k) * DIM**-0.5
    weights = np.tril(np.exp(scores))
    return np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)


def main() -> None:
    inputs = np.random.default_rng(0).standard_normal((3, 1, TOKENS, HEADS, DIM)).astype("float16")
    q, k, v = map(cupy.asarray, inputs)
    out = cupy.empty_like(q)
    attention(q, k, v, out=out, causal=True, stream=cupy.cuda.get_current_stream().ptr)

    exact = expected(*inputs.astype("float64"))
    error = np.linalg.norm(cupy.asnumpy(out) - exact) / np.linalg.norm(exact)
    assert error < 1e-3, error
    assert sys.modules.get("torch") is None
    print(f"Relative error {error:.1e}, and PyTorch was not imported.")


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # or tvm-ffi imports it, if it is there
    main()
