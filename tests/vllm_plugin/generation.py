"""Starts an engine in this process, and generates."""

import os
import random
import sys
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from checkpoints import VOCABULARY
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.utils import deep_gemm
from vllm_environment import ON_GPU

from benchmarks.engines.random_model import NO_WARM_UPS
from cute_attention.integrations.vllm import indexer
from cute_attention.integrations.vllm.backend import logger

# vLLM would import itself in a new process to look at each kind of model, which takes 15 s.
registry._run_in_subprocess = lambda function: function()

_SMALL = {
    "attention_backend": "CUTE",
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "block_size": 16,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,  # so that prompts are cut into chunks
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.05,
    "enforce_eager": not ON_GPU,
    "kernel_config": NO_WARM_UPS,
}
#: Random drafts, accepted all the same: every query token of a verifying step is then checked.
ACCEPTED_MTP = {
    "method": "mtp",
    "num_speculative_tokens": 2,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [1.0, 1.0],
}


class Generated(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # at each step, of the likeliest tokens
    cached: int  # of the prompt's tokens


@contextmanager
def engine(model, **options):
    """Some models set vLLM's variables, which must not reach the next engine."""
    with mock.patch.dict(os.environ):
        yield from _engine(model, **options)


def _engine(model, **options):
    stock = {name: getattr(deep_gemm, name) for name in indexer.FUNCTIONS}
    llm = LLM(model, **_SMALL | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm.llm_engine
        cleanup_dist_env_and_memory()
        for name, function in stock.items():  # the next engine may be on the default backend
            indexer.rebind(name, function)
        if layers := sys.modules.get("vllm.models.deepseek_v32.attention"):
            layers.fused_q = sys.modules["vllm.models.deepseek_v32.common.kernels"].fused_q


@contextmanager
def our_log():
    """A list that receives the plug-in's lines."""
    lines = []

    def keep(message, *arguments):
        lines.append(message % arguments)

    with mock.patch.multiple(logger, info_once=keep, warning_once=keep, error=keep):
        yield lines


def prompts_of(*lengths, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(3, VOCABULARY), k=length) for length in lengths]


def generate(llm, prompts, steps=4):
    greedy = SamplingParams(
        temperature=0, max_tokens=steps, logprobs=8, ignore_eos=True, detokenize=False
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = []
    for result in llm.generate(requests, greedy, use_tqdm=False):
        (out,) = result.outputs
        logprobs = [{token: x.logprob for token, x in step.items()} for step in out.logprobs]
        prompt, cached = result.prompt_token_ids, result.num_cached_tokens
        results.append(Generated(prompt, list(out.token_ids), logprobs, cached))
    return results


def serve_a_mix(llm, longest=100, steps=4):
    """Whole and chunked prefills beside decode steps; then a prompt whose start is cached."""
    prompts = prompts_of(5, longest, 1, 37)
    results = generate(llm, prompts, steps)
    (again,) = generate(llm, [prompts[1][:-3] + prompts[3][:20]], steps)
    assert again.cached > 0
    return [*results, again]
