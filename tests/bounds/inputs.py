"""A problem's tensors, by the names of our arguments. The peers get the same values."""

import torch

from cute_attention import reference
from cute_mla_decode.cache_formats import CACHE_FORMATS
from support.indexer import paged_inputs, ragged_inputs

from .problem import SMS, Problem

FP8 = torch.float8_e4m3fn


def indexer_arguments(problem: Problem) -> list:
    """Of `paged_mqa_logits` or `mqa_logits`."""
    tokens, keys = problem.queries, problem.keys
    if problem.kind == "ragged logits":
        return ragged_inputs([0] * tokens, [keys] * tokens, keys, problem.heads)
    lengths = [keys] * problem.requests
    return paged_inputs(lengths, tokens, problem.heads, page=problem.page, parts=SMS)


def make_inputs(problem: Problem, *, filled: bool = True) -> dict[str, torch.Tensor]:
    """Scores have unit variance. Unless `filled`, the memory is never touched, and costs none."""
    torch.manual_seed(0)
    requests, queries, keys = problem.requests, problem.queries, problem.keys

    def values(*shape: int) -> torch.Tensor:
        dtype = FP8 if problem.fp8 else torch.bfloat16
        return torch.randn(shape).to(dtype) if filled else torch.empty(shape, dtype=dtype)

    def shuffled(*shape: int) -> torch.Tensor:
        return torch.randperm(torch.Size(shape).numel(), dtype=torch.int32).view(shape)

    def latent_cache(*shape: int) -> torch.Tensor:
        if not problem.quantised:
            return values(*shape, problem.dims[0])
        row, slots = CACHE_FORMATS[problem.quantised], torch.Size(shape).numel()
        cache = torch.empty(*shape, row.width, dtype=torch.uint8 if row.is_packed else FP8)
        if filled:
            rows = values(slots, row.key)
            reference.append_mla_cache(cache, rows, torch.arange(slots), kv_format=row.name)
        return cache

    q_shape = requests, queries, problem.heads, problem.dims[0]
    if problem.kind == "sparse":
        slots = requests * keys
        kv = latent_cache(slots // 64, 64) if problem.quantised else latent_cache(slots)
        lists = torch.stack([shuffled(keys) for _ in range(queries)])
        indices = shuffled(requests, keys)[:, lists].contiguous()
        return {"q": values(*q_shape), "kv": kv, "indices": indices}
    inputs, stored = {"q": values(*q_shape)}, (requests, keys)
    if problem.page:
        stored = requests * keys // problem.page, problem.page
        inputs["page_table"] = shuffled(requests, keys // problem.page)
        inputs["seqused_k"] = torch.full((requests,), keys, dtype=torch.int32)
    if problem.kind == "mla":
        return inputs | {"kv": latent_cache(*stored)}
    inputs["k"], inputs["v"] = (values(*stored, problem.kv_heads, dim) for dim in problem.dims)
    if problem.kind == "backward":
        inputs["grad_out"] = values(*q_shape[:-1], problem.dims[1])
    return inputs
