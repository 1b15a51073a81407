"""What needs a real GPU: rounding, graphs, streams, several devices, and sizes that fill it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_paged_metadata as indexer
from support.indexer import check_logits, int32, paged_inputs, ragged_inputs
from triton_paged_metadata import reference

pytestmark = pytest.mark.gpu


def sms():
    return torch.cuda.get_device_properties().multi_processor_count


def step(q, cache, weights, lengths, table, _, columns):
    schedule = indexer.get_paged_mqa_logits_metadata(lengths, 64, sms())
    logits = indexer.paged_mqa_logits(q, cache, weights, lengths, table, schedule, columns)
    return logits, indexer.topk_indices(logits, lengths, 2048, page_table=table, page_size=64)


def test_a_graph_follows_its_lengths():
    inputs = paged_inputs([[40000, 40000]] * 5, 2, 64, device="cuda")
    lengths, table = inputs[3:5]
    step(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits, slots = step(*inputs)
    for new in ([1, 0, 300, 2049, 5], [40000, 9000, 0, 4097, 33000]):
        lengths.copy_(int32(new)[:, None] + int32([-1, 0]))
        logits.fill_(torch.nan)
        graph.replay()
        exact = reference.paged_mqa_logits(inputs[0].double(), *inputs[1:])
        seen = exact != -torch.inf
        assert (logits - exact)[seen].norm() <= 1e-3 * exact[seen].norm()
        wanted = reference.topk_indices(logits, lengths, 2048, page_table=table, page_size=64)
        assert torch.equal(slots, wanted)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_is_quantised_as_on_the_cpu(dtype, rounded):
    """In order, the values meet every tie. Shuffled, they reach the subnormal codes."""
    torch.manual_seed(0)
    every = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0)
    values = torch.cat([every, every[torch.randperm(2**16)]]).repeat(9)
    for name, width, row in (("append_indexer_cache", 128, 132), ("append_mla_cache", 576, 656)):
        new = values.view(-1, width)
        wanted, slots = torch.zeros(len(new) // 64, 64, row).byte(), torch.arange(len(new))
        cache = wanted.cuda()
        getattr(reference, name)(wanted, new, slots, power_of_two_scales=rounded)
        getattr(indexer, name)(cache, new.cuda(), slots.cuda(), power_of_two_scales=rounded)
        assert torch.equal(cache.cpu(), wanted)


def test_a_graph_of_prefill_follows_its_inputs():
    q, k, scales, weights, starts, ends = ragged_inputs([0] * 9, [9000] * 9, 9000, device="cuda")
    new, slots = torch.randn(9, 576, device="cuda"), torch.arange(9, device="cuda")
    caches = [torch.zeros(2, 64, row, device="cuda").byte() for row in (132, 656, 132, 656)]

    def prefill(module, keys, latent):
        module.append_indexer_cache(keys, new[:, :128], slots)
        module.append_mla_cache(latent, new, slots)
        table = module.page_table_from_csr(starts, ends, 4)
        return table, module.mqa_logits(q, k, scales, weights, starts, ends, clean=True)

    prefill(indexer, *(x.clone() for x in caches[:2]))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        table, logits = prefill(indexer, *caches[:2])
        chosen = indexer.topk_indices(logits, ends - starts, 512, starts=starts)
    for first, length in ((0, 100), (3, 8000)):
        starts.copy_(first + torch.arange(9)), ends.copy_(starts + length)
        new.normal_(), slots.add_(50)
        graph.replay()
        wanted, exact = prefill(reference, *caches[2:])
        assert torch.equal(table, wanted) and all(map(torch.equal, caches[:2], caches[2:]))
        assert torch.equal(seen := logits.isfinite(), exact.isfinite())
        assert (logits - exact)[seen].norm() <= 1e-3 * exact[seen].norm()
        wanted = reference.topk_indices(logits, ends - starts, 512, starts=starts)
        assert torch.equal(chosen, wanted)


def test_no_call_waits_for_the_gpu():
    inputs = paged_inputs([5000, 70], device="cuda")
    step(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        slots = step(*inputs)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (slots >= 0).sum(1).tolist() == [2048, 70]


def test_side_streams_in_threads():
    inputs = paged_inputs([30000, 7000], device="cuda")
    wanted = step(*inputs)[1]
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            lengths = torch.zeros_like(inputs[3])
            torch.cuda._sleep(10_000_000)  # a kernel on another stream would see the zeros
            return torch.equal(step(*inputs[:3], lengths.copy_(inputs[3]), *inputs[4:])[1], wanted)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    *tensors, columns = paged_inputs([5000, 70], device="cuda:0")
    slots = step(*(x.to("cuda:1") for x in tensors), columns)[1]
    assert torch.equal(slots.to("cuda:0"), step(*tensors, columns)[1])
    assert torch.cuda.current_device() == 0


def test_repeats_give_the_same_bits():
    inputs = paged_inputs([[n, n + 1] for n in range(100, 40000, 1500)], 2, 64, device="cuda")
    inputs[5] = indexer.get_paged_mqa_logits_metadata(inputs[3], 64, sms())
    ragged = ragged_inputs([0] * 300, range(9700, 10000), 10000, 64, device="cuda")

    def run():
        logits = indexer.paged_mqa_logits(*inputs, clean=True)
        chosen = (indexer.topk_indices(x, inputs[3], 2048) for x in (logits, logits.sign()))
        return logits, *chosen, indexer.mqa_logits(*ragged, clean=True)

    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(1000))


def test_a_million_keys():
    inputs = paged_inputs([1_000_003, 5], heads=64, parts=sms(), device="cuda")
    check_logits(indexer.paged_mqa_logits, *inputs)
    arguments = indexer.paged_mqa_logits(*inputs), inputs[3], 2048
    assert torch.equal(indexer.topk_indices(*arguments), reference.topk_indices(*arguments))


@pytest.mark.parametrize("rows", [1, 5, 30])
def test_a_graph_cuts_rows_into_parts_by_their_lengths(rows):
    """Each launch must wait for the one before it, which writes the logits or reads the lists."""
    noise, lengths = torch.randn(3, rows, 300_000, device="cuda"), int32([0] * rows, "cuda")
    logits = torch.empty_like(noise[0])

    def layers():
        return [indexer.topk_indices(torch.neg(x, out=logits), lengths, 2048) for x in noise]

    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layers()
    for longest in (300_000, 3000, 100_001, 20_000):
        lengths.copy_(torch.linspace(longest, 9, rows))
        graph.replay()
        for x, chosen in zip(noise, results, strict=True):
            assert torch.equal(chosen, reference.topk_indices(-x, lengths, 2048))


def test_a_graph_of_layers_that_share_their_buffers():
    """The logits start early too. They must wait for the queries, and for the last top-k."""
    q, *rest = paged_inputs([40000, 9000, 70], heads=64, parts=sms(), device="cuda")
    rest[-1] = 40000  # a width that top-k can stage
    layers = [torch.randn(q.shape, device="cuda").to(q.dtype) for _ in range(4)]
    logits = indexer.paged_mqa_logits(q, *rest)

    def run(finish):
        results = []
        for x in layers:
            finish(indexer.paged_mqa_logits(q.copy_(x), *rest, out=logits))
            results.append(indexer.topk_indices(logits, rest[2], 2048))
            finish(None)
            finish(indexer.paged_mqa_logits(layers[0], *rest, out=logits))
        return results

    wanted = run(lambda _: torch.cuda.synchronize())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(lambda _: None)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, results, wanted))


def test_many_requests():
    """Copies of a few requests, as the reference is slow."""
    q, cache, weights, lengths, table, _, n = inputs = paged_inputs(
        [100, 0, 300, 1, 64, 0, 257], device="cuda"
    )
    check_logits(indexer.paged_mqa_logits, *inputs)
    few = indexer.paged_mqa_logits(*inputs, clean=True)
    chosen, copy = reference.topk_indices(few, lengths, 32), torch.arange(70_000).cuda() % 7
    q, lengths = q.view(torch.uint8)[copy].view(q.dtype), lengths[copy]
    schedule = indexer.get_paged_mqa_logits_metadata(lengths, 64, sms())
    rest = weights[copy], lengths, table[copy], schedule, n
    many = indexer.paged_mqa_logits(q, cache, *rest, clean=True)
    assert torch.equal(many, few[copy])
    assert torch.equal(indexer.topk_indices(many, lengths, 32), chosen[copy])
