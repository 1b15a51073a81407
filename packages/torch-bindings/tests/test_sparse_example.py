"""The example's decode step: a graph on a GPU; without one, each kernel in its stand-in."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from cute_attention import reference
from support.attention import FP8_CACHE_LIMIT, assert_close
from support.interpreter import kernel_device

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/sparse_decode.py"))


@pytest.mark.one_arch
def test_replays_follow_growing_lengths(target):
    torch.manual_seed(0)
    k, growth = (2048, [2046, 0, 0, 9000, 50_000]) if target.is_gpu else (70, [68, 0, 190])
    longest = sum(growth) + 64
    with kernel_device() as device:
        layer = EXAMPLE["Layer"](3, longest, 16, 64 if target.is_gpu else 8, k, device)
        caches = [x.fill_(255) for x in (layer.index_cache, layer.mla_cache)]  # NaN
        step = layer.captured()
        layer.prefill(2, 1)
        for tokens in growth:
            layer.prefill(0, tokens)
            layer.next_tokens()
            index_cache, mla_cache = expected = [x.clone() for x in caches]
            logits, chosen, out = step()

            reference.append_indexer_cache(index_cache, layer.index_k, layer.slots)
            reference.append_mla_cache(mla_cache, layer.kv, layer.slots)
            assert all(map(torch.equal, caches, expected))
            lengths, table = layer.lengths, layer.page_table
            schedule = reference.get_paged_mqa_logits_metadata(lengths, 64, 1)
            inputs = layer.index_q.double(), index_cache, layer.weights, lengths, table, schedule
            exact = reference.paged_mqa_logits(*inputs, longest)
            seen = exact > -math.inf
            assert (logits[seen] - exact[seen]).norm() < 1e-3 * exact[seen].norm()
            # From the kernel's logits, since rounding may swap the last of the best.
            best = reference.topk_indices(logits, lengths, k, page_table=table, page_size=64)
            assert torch.equal(chosen, best)
            assert torch.equal((chosen >= 0).sum(1), lengths.clamp(max=k).long())
            exact = reference.sparse_mla(layer.q.double(), mla_cache, best, scale=192**-0.5)
            assert_close(out, None, exact, None, FP8_CACHE_LIMIT)
            assert (out[1] == 0).all()


def test_it_runs_as_a_script(capsys):
    EXAMPLE["main"]()
    assert "lengths [5003, 2049, 0]: [2048, 2048, 0] keys chosen" in capsys.readouterr().out
