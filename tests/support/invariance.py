"""Helpers for the promise of `batch_invariant`."""

import torch

from cute_core import Alibi, Sigmoid, SoftCap, Variant

from .dlpack import has_lse


class Hooks(Variant):
    """Every softmax hook, with products that feed sums. It knows nothing of lengths."""

    def score(self, score, at):
        return score * 0.9 + at.key * 0.001

    def mask(self, at):
        return (at.key + at.head) % 5 != 0

    def statistics(self, lse, at):
        return lse.logaddexp(at.head * 0.3 + 5) + 0.001 * at.query

    def output(self, value, at):
        return value * 1.7 + at.channel / 999


def invariant_options(variant, sink, heads, device):
    """Of a causal call. `variant` is a name, or empty."""
    ramp = torch.linspace(0.01, 1, heads, device=device)
    variants = {"alibi": Alibi(ramp / 50), "softcap": SoftCap(9), "sigmoid": Sigmoid(-5)}
    chosen = (variants | {"hooks": Hooks(), "": None})[variant]
    options = {"causal": True, "batch_invariant": True, "return_lse": has_lse(chosen)}
    return options | {"variant": chosen, "sink": 9 * ramp if sink else None}


def listed(results):
    """The output, and the LSE if there is one."""
    return [x for x in results if x is not None] if isinstance(results, tuple) else [results]


def rows_of(x, steps, first):
    """The rows of these (start, stop) positions; row 0 is position `first`."""
    return torch.cat([x[start - first : stop - first] for start, stop in steps])


def assert_same_bits(results, expected):
    """Unlike `torch.equal`, this tells -0 from 0."""
    for one, other in zip(results, expected, strict=True):
        assert one.shape == other.shape
        bits = torch.int16 if one.itemsize == 2 else torch.int32
        differing = one.contiguous().view(bits) != other.contiguous().view(bits)
        assert not differing.any(), f"{int(differing.sum())} of {one.numel()} elements differ"


def paged(caches, lengths, page, generator, starts=None):
    """The first `lengths` keys of each of `caches`, as requests in shuffled pages, and the table.

    Unused cache is NaN, as are the keys before `starts`, whose whole pages are -1.
    """
    counts = [-(-length // page) for length in lengths]
    order = (torch.randperm(sum(counts), generator=generator) + 1).split(counts)
    table = torch.full((len(lengths), max(counts)), -1, dtype=torch.int32)
    pools = [torch.full((sum(counts) + 1, page, *x.shape[1:]), torch.nan) for x in caches]
    for i, (pages, length) in enumerate(zip(order, lengths, strict=True)):
        start = starts[i] if starts else 0
        table[i, start // page : len(pages)] = pages[start // page :]
        positions = torch.arange(start, length)
        for pool, x in zip(pools, caches, strict=True):
            pool[pages[positions // page], positions % page] = x[start:length].cpu().float()
    pools = [pool.to(x.device, x.dtype) for pool, x in zip(pools, caches, strict=True)]
    return pools, table.to(caches[0].device)


def steps_of(rng, first, stop, count):
    """Random (start, stop) runs of tokens: decode steps, verified drafts and chunks."""
    starts = [rng.randrange(first, stop) for _ in range(count)]
    return [(x, min(x + rng.choice([1, 1, 1, 4, 7, 50, 300]), stop)) for x in starts]


def too_many_to_split(target):
    """A batch in which a request has the least workspace, and is split only if it is one tile."""
    return -(-target.device.sm_count // 4)
