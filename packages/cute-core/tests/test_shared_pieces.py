"""Mask, softmax, roles and pipes in Blackwell's shape: a thread owns a whole row of scores."""

from dataclasses import dataclass

import numpy as np
import pytest
from cutlass import Float32, Int32, cute

from cute_core import Address, Record
from cute_core.attention.mask import KeyBlocks, Mask
from cute_core.attention.masking import apply_mask
from cute_core.attention.softmax import Arithmetic, Softmax
from cute_core.device.pipeline import open_pipelines
from cute_core.device.score_tile import ScoreTile
from cute_core.device.warp_layout import Pipe, Role, WarpLayout
from cute_core.fast_math import LOG2_E
from cute_core.runtime.spec import Pointer, Spec
from support.memory import array

ROWS, KEYS, WIDTH = 96, 120, 8


class Params(Record):
    scores: Address
    out: Address
    mask: Mask


class Message(Record):
    block: int
    blocks: KeyBlocks


@dataclass(frozen=True)
class MeanKey(Spec):
    """Each row's LSE, and its mean key index under the softmax. One warp announces the blocks."""

    @property
    def warp_layout(self):
        roles = Role("announce", range(0, 1), 128), Role("softmax", range(1, 4), 128)
        return WarpLayout(
            self.arch,
            roles,
            (Pipe("mail", "announce", ("softmax",), 3, 32, align=16, lanes_read=True),),
        )

    @property
    def block(self):
        return self.warp_layout.block

    def example(self):
        return Params(Pointer("scores"), Pointer("out"), Mask())

    def trace(self, params):
        mean_key(params, open_pipelines(self.warp_layout)["mail"])


def masked_block(params, mail, item, row):
    mail.wait(item)
    message = mail.read(item, Message(0, KeyBlocks(0, 0, 0, 0, 0)))
    mail.done(item)
    first = message.block * WIDTH
    values = tuple(array(Float32, params.scores)[row * KEYS + first + c] for c in range(WIDTH))
    scores = ScoreTile((values,), Int32(0), lanes_per_row=1)
    position = [row + KEYS - ROWS]
    return apply_mask(scores, params.mask, position, message.blocks, message.block, WIDTH), first


def weighted(weights, first):
    return sum(weight * Float32(first + c) for c, weight in enumerate(weights.values[0]))


@cute.jit
def mean_key(params, mail):
    blocks = params.mask.blocks(KEYS - ROWS, ROWS, KEYS, WIDTH)
    row = cute.arch.thread_idx()[0] - 32
    if row < 0:
        for item in range(blocks.last + 1 - blocks.first):
            mail.send(item, Message(blocks.first + item, blocks))
    else:
        scores, first = masked_block(params, mail, Int32(0), row)
        softmax, shifted = Softmax.start(scores, Float32(LOG2_E), Arithmetic())
        softmax, weights = softmax.probabilities(shifted)
        total = weighted(weights, first)
        for item in range(1, blocks.last + 1 - blocks.first):
            scores, first = masked_block(params, mail, item, row)
            softmax, shifted, rescale = softmax.update_max(scores)
            softmax, weights = softmax.probabilities(shifted)
            total = total * rescale.factors[0] + weighted(weights, first)
        inverses, lses = softmax.finish()
        out = array(Float32, params.out)
        out[row], out[ROWS + row] = total * inverses[0], lses[0].value


@pytest.mark.parametrize(
    "mask", [Mask(), Mask(right=0), Mask(13, 2)], ids=["full", "causal", "window"]
)
@pytest.mark.parametrize("offset", [0, -1e5])
def test_row_per_thread_softmax(target, mask, offset):
    rng, keys = np.random.default_rng(0), np.arange(KEYS)
    scores = (rng.normal(size=(ROWS, KEYS)) * (1 + keys / 8) + offset).astype(np.float32)
    out = target.array(np.full((2, ROWS), np.nan, np.float32))
    spec = MeanKey(target.arch)
    target.launch(spec, 1, spec.example().replace(mask=mask), scores=target.array(scores), out=out)

    distance = keys - np.arange(KEYS - ROWS, KEYS)[:, None]
    weights = np.exp(scores.astype(float) - offset) * (
        (-mask.left <= distance) & (distance <= mask.right)
    )
    np.testing.assert_allclose(
        out.numpy()[0], weights @ keys / weights.sum(1), rtol=1e-4, atol=1e-4
    )
    np.testing.assert_allclose(
        out.numpy()[1], np.log(weights.sum(1)) + offset, rtol=1e-6, atol=1e-4
    )
