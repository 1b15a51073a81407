"""Inputs for a third party's latent attention kernel, its launch, and its float64 answer."""

import math

import numpy as np
from cute_launch import CuteKernel
from fa4_problem import LSE_LIMIT, aligned
from mla_cases import BATCH, FP8, LATENT, ROTARY

from ptxsim.numerics import narrow_bits, widen_bits

# Relative L2 error against float64; one row may have three times as much.
LIMITS = {"bfloat16": 5e-3, "float16": 1e-3, FP8: 4e-2}
_KINDS = {"bfloat16": "bf16", "float16": "f16", FP8: "e4m3"}
_SCALE = (LATENT + ROTARY) ** -0.5


class MlaProblem:
    def __init__(self, case, folder):
        self.case = case
        random, kind = np.random.default_rng(0), _KINDS[case.dtype]
        q = random.standard_normal((BATCH, case.queries, case.heads, LATENT + ROTARY))
        kv = random.standard_normal((BATCH, case.pages * case.page, LATENT + ROTARY))
        # Keys grow and shrink enough for the running maximum to pass any rescaling threshold.
        kv *= 2.2 + 2 * np.cos(np.arange(kv.shape[1]) / 90 + 2)[:, None]
        q, kv = (narrow_bits(x.astype(np.float32), kind) for x in (q, kv))
        self.expected, self.expected_lse = self._attend(widen_bits(q, kind), widen_bits(kv, kind))

        order = random.permutation(BATCH * case.pages).astype(np.int32)
        cache = kv.reshape(len(order), case.page, -1)[np.argsort(order)]
        table, lengths = aligned(order.reshape(BATCH, -1)), aligned(np.array(case.keys, np.int32))
        (q, q_rotary), (kv, k_rotary) = (
            map(aligned, np.split(x, [LATENT], -1)) for x in (q, cache)
        )
        self.out = aligned(np.empty(q.shape, np.uint16))
        self.lse = aligned(np.empty(q.shape[:-1], np.float32))
        if case.library == "flash-attn-4":
            inputs = q_rotary, q, k_rotary[:, :, None], kv[:, :, None]
            self.arguments = [*inputs, self.out, self.lse, _SCALE, lengths, table]
        else:
            inputs, splits, rank = (q, q_rotary, kv, k_rotary, table), 1, 0
            scales = _SCALE, 1.0, math.log(2)  # of the scores, the output and the LSE
            self.arguments = [*inputs, self.out, self.lse, splits, lengths, rank, *scales]
        kernel = CuteKernel(*((folder / f"{case}.{x}").read_text() for x in ("ptx", "mlir")))
        self.launch = kernel.launch(self.arguments)
        self.poison_outputs()

    def poison_outputs(self):
        self.out.fill(0x7FFF)
        self.lse.fill(np.nan)

    def _attend(self, q, kv):
        q, kv = q.astype(np.float64), kv.astype(np.float64)[:, None]
        last = np.array(self.case.keys)[:, None] + np.arange(-self.case.queries, 0)
        visible = np.arange(kv.shape[2]) <= last[..., None, None]
        scores = np.where(visible, q @ kv.swapaxes(-1, -2) * _SCALE, -np.inf)
        lse = np.logaddexp.reduce(scores, axis=-1)
        return np.exp(scores - lse[..., None]) @ kv[..., :LATENT], lse

    def check(self):
        limit, norm = LIMITS[self.case.dtype], np.linalg.norm
        error = widen_bits(self.out, _KINDS[self.case.out_dtype]) - self.expected
        assert norm(error) <= limit * norm(self.expected)
        assert (norm(error, axis=-1) <= 3 * limit * norm(self.expected, axis=-1)).all()
        assert np.abs(self.lse - self.expected_lse).max() <= LSE_LIMIT
        return norm(error) / norm(self.expected)
