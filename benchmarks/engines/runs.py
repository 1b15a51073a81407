"""What is measured on one engine."""

import statistics
import time
from collections import defaultdict
from typing import Any
from unittest import mock

import torch
from vllm import LLM, SamplingParams

from .loads import Request, prompt_of
from .models import Model
from .random_model import NO_WARM_UPS, options_for
from .report import Run, kernel_table

_GRAPH_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]


def start(model: Model, backend: str | None, inductor: bool) -> LLM:
    compilation: dict[str, Any] = {"cudagraph_capture_sizes": _GRAPH_SIZES}
    if not inductor:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL"}
    return LLM(
        **options_for(model.config),
        attention_backend=backend,
        kv_cache_dtype=model.kv_cache_dtype,
        kv_cache_memory_bytes=model.cache_bytes,
        gpu_memory_utilization=0.05,  # so much must be free; several engines share the GPU
        max_model_len=16384,
        max_num_seqs=128,
        max_num_batched_tokens=2048,
        enable_prefix_caching=False,
        compilation_config=compilation,
        kernel_config=NO_WARM_UPS,
    )


def whole_run(llm: LLM, load: list[Request]) -> Run:
    """Tokens are timed as they leave the engine's core; streaming them would slow the run."""
    greedy: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    prompts = [{"prompt_token_ids": prompt_of(i, request)} for i, request in enumerate(load)]
    sampling = [SamplingParams(max_tokens=request.output_tokens, **greedy) for request in load]
    processor, steps = llm.llm_engine.output_processor, []
    process = processor.process_outputs

    def note_and_process(outputs: list[Any], **others: Any) -> Any:
        steps.append((time.perf_counter(), outputs))
        return process(outputs, **others)

    with mock.patch.object(processor, "process_outputs", note_and_process):
        began = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - began
    arrivals = defaultdict[str, list[float]](list)
    for now, outputs in steps:
        for output in outputs:
            arrivals[output.request_id] += [now - began] * len(output.new_token_ids)
    return Run(
        seconds,
        statistics.median(times[0] for times in arrivals.values()),
        statistics.median((x[-1] - x[0]) / (len(x) - 1) for x in arrivals.values()),
    )


def profile(llm: LLM, load: list[Request]) -> str:
    """The kernels that take longest. Launches in this process are slower from then on."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        whole_run(llm, load)
    events = profiler.profiler.kineto_results.events()  # `events()` would parse them for seconds
    on_gpu = (x for x in events if x.device_type() == torch.autograd.DeviceType.CUDA)
    return kernel_table([(x.start_ns(), x.end_ns(), x.name()) for x in on_gpu])
