"""Inputs for a FlashAttention-4 case, its launch, and its float64 answer."""

import numpy as np
from cute_launch import CuteKernel

from ptxsim.numerics import FP8, narrow_bits, widen_bits

# Relative L2 error against float64; one row may have three times as much. With FP8 inputs, the
# weights are rounded to that type too.
LIMITS = {"bfloat16": 5e-3, "float16": 1e-3, "float8_e4m3fn": 1.5e-2, "float8_e5m2": 3e-2}
LSE_LIMIT = 1e-3
KINDS = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def aligned(values):
    """A copy on a 128-byte boundary, as an allocation on a GPU is."""
    raw = np.empty(values.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 128
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


class Problem:
    def __init__(self, case, folder):
        self.case = case
        self.kind = KINDS[case.dtype]
        self.out_kind = "bf16" if self.kind in FP8 else self.kind
        random = np.random.default_rng(0)
        q_axes, k_axes = case.shapes()
        row, key_row = (case.heads, case.dim), (case.heads // case.group, case.dim)
        q = random.standard_normal((sum(case.queries), *row))
        k, v = random.standard_normal((2, sum(case.keys), *key_row))
        # Keys grow and shrink enough for the running maximum to pass any rescaling threshold.
        k *= 3.2 + 3 * np.cos(np.arange(len(k)) / 60)[:, None, None]
        self.q, self.k, self.v = (narrow_bits(x.astype(np.float32), self.kind) for x in (q, k, v))
        self.out = aligned(np.empty((*q_axes, *row), np.uint16))
        self.lse = aligned(np.empty((*q_axes[:-1], case.heads, q_axes[-1]), np.float32))

        stored = [x.reshape(*k_axes, *key_row) for x in (self.k, self.v)]
        extras = []
        if case.ragged:
            extras = [np.cumsum([0, *x], dtype=np.int32) for x in (case.queries, case.keys)]
        if case.page:
            table = random.permutation(k_axes[0]).astype(np.int32)
            stored = [x[np.argsort(table)] for x in stored]
            extras = [table.reshape(len(case.keys), -1)]
        tensors = [aligned(x) for x in (self.q.reshape(self.out.shape), *stored)]
        self.arguments = [*tensors, self.out, self.lse, case.dim**-0.5, *extras]
        if case.arch == "sm_100a":
            self.arguments.append(max(case.queries))

        kernel = CuteKernel(*((folder / f"{case}.{x}").read_text() for x in ("ptx", "mlir")))
        for kind in list(kernel.host.parameters.values())[len(self.arguments) : -1]:
            assert "memref<i64" in kind, kind  # room for the tensor maps that each CTA edits
            self.arguments.append(aligned(np.zeros((64, 32), np.int64)))
        self.launch = kernel.launch(self.arguments)
        self.expected, self.expected_lse = self._attend()
        self.poison_outputs()

    def poison_outputs(self):
        self.out.fill(0x7FFF)
        self.lse.fill(np.nan)

    def _attend(self):
        case, outs, lses = self.case, [], []
        q, k, v = (
            np.split(widen_bits(x, self.kind).astype(np.float64), np.cumsum(lengths)[:-1])
            for x, lengths in ((self.q, case.queries), (self.k, case.keys), (self.v, case.keys))
        )
        for queries, keys, values in zip(q, k, v, strict=True):
            keys, values = (x.repeat(case.group, axis=1) for x in (keys, values))
            scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * case.dim**-0.5
            if case.causal:
                visible = np.tri(len(queries), len(keys), len(keys) - len(queries), bool)
                scores = np.where(visible, scores, -np.inf)
            lse = np.logaddexp.reduce(scores, axis=-1)
            out = np.exp(scores - lse[..., None]) @ values.transpose(1, 0, 2)
            outs.append(out.transpose(1, 0, 2))
            lses.append(lse.T)
        return np.concatenate(outs), np.concatenate(lses)

    def check(self):
        limit, norm = LIMITS[self.case.dtype], np.linalg.norm
        error = widen_bits(self.out, self.out_kind).reshape(self.expected.shape) - self.expected
        assert norm(error) <= limit * norm(self.expected)
        assert (norm(error, axis=-1) <= 3 * limit * norm(self.expected, axis=-1)).all()
        lse = self.lse.swapaxes(-1, -2).reshape(self.expected_lse.shape)
        assert np.abs(lse - self.expected_lse).max() <= LSE_LIMIT
        return norm(error) / norm(self.expected)
