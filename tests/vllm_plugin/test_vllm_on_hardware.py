"""Models with real attention shapes, under graphs, beside vLLM's default backend; and a server."""

import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from statistics import mean
from unittest import mock

import pytest
import v4_stand_ins
from checkpoints import checkpoint
from generation import Generated, engine, generate, our_log, prompts_of
from oracle import GAPS, expected_logprobs
from real_shapes import MODELS
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction
from vllm_environment import ON_GPU, free_ports

from benchmarks.engines.random_model import NO_WARM_UPS, options_for
from cute_attention.compat import vllm as compat
from cute_attention.integrations.vllm import indexer

#: The longest has three chunks, and more keys than a sparse model keeps.
PROMPTS = prompts_of(2600, 700, 90, 5, 1, 33)
ONLY_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL"}
SIZES = {
    "dtype": "bfloat16",
    "block_size": None,
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 1 << 30,
    "enable_prefix_caching": False,
    "compilation_config": ONLY_GRAPHS,
    "additional_config": {"gdn_prefill_backend": "triton"},  # Qwen3.5's would need FlashInfer
}


def mean_gap(ours, theirs):
    """Over the likeliest tokens of both, at each step before which they chose alike."""
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        for step, (mine, other) in enumerate(zip(a.logprobs, b.logprobs, strict=True)):
            if a.tokens[:step] == b.tokens[:step]:
                gaps.append(mean(abs(mine[x] - other[x]) for x in mine.keys() & other.keys()))
    print(f"GAP {mean(gaps):.4f}, at most {max(gaps):.4f}, over {len(gaps)} steps")
    assert len(gaps) >= 3 * len(ours), "too few decode steps can be compared"
    return mean(gaps)


@contextmanager
def triton_compiles():
    """A list that receives the module of each kernel that Triton's launcher compiles or loads."""
    modules, compile_one = [], JITFunction._do_compile

    def note_and_compile(kernel, *arguments, **keywords):
        modules.append(kernel.fn.__module__)
        return compile_one(kernel, *arguments, **keywords)

    with mock.patch.object(JITFunction, "_do_compile", note_and_compile):
        yield modules


def assert_like_the_default(name, limit, prompts=PROMPTS, steps=16, **options):
    options = options_for(MODELS[name]) | SIZES | options
    with engine(**options | {"attention_backend": None}) as llm:
        expected = generate(llm, prompts, steps)
    with our_log() as log, engine(**options) as llm, triton_compiles() as compiled:
        results = generate(llm, prompts, steps)
    assert not [name for name in compiled if name.startswith("cute_attention")], compiled
    print(*log, sep="\n")
    assert mean_gap(results, expected) < limit
    assert log[0].startswith("CUTE runs") and not any("CUTE leaves" in x for x in log), log


@pytest.mark.skipif(ON_GPU, reason="the next test has it")
@pytest.mark.full
@pytest.mark.parametrize("name", ["mimo", "llama4"])
def test_like_the_default_backend_on_a_cpu(name):
    """That is Triton's there. Windows and chunks are shortened, for the interpreter's sake."""
    spans = "sliding_window", "sliding_window_size", "attention_chunk_size"
    short = {key: 16 for key in spans if key in MODELS[name]}
    options = options_for(MODELS[name] | short | {"hidden_size": 256})
    options |= {"dtype": "float16", "block_size": 16, "max_model_len": 64}
    options |= {"kv_cache_memory_bytes": 32 << 20, "compilation_config": {"mode": 0}}
    assert_like_the_default(name, GAPS["float16"], prompts_of(21, 3), steps=4, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in MODELS if name != "deepseek-v4"])
def test_like_the_default_backend(name, monkeypatch):
    """vLLM has no full graphs for Llama 4's chunked layers."""
    if name == "qwen3.5":  # its linear layers would compile every tuning candidate, for minutes
        monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, given: tuner.configs[:1])
    assert_like_the_default(name, GAPS["bfloat16"], enforce_eager=name == "llama4")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["qwen3", "gpt-oss", "gemma4", "deepseek-v3", "deepseek-v3.2", "glm-5.3"]
)
def test_like_the_default_backend_over_an_fp8_cache(name):
    cache = "fp8_ds_mla" if name == "glm-5.3" else "fp8"  # vLLM's FlashMLA needs the full name
    assert_like_the_default(name, GAPS["fp8"], kv_cache_dtype=cache)


@pytest.mark.gpu
def test_deepseek_v4_is_like_the_default(monkeypatch):
    """Its caches are always FP8. The longest prompt has more compressed keys than it keeps."""
    v4_stand_ins.install(monkeypatch)
    called = set()

    def noted(function):
        def call(*arguments, **keywords):
            called.add(function.__name__)
            return function(*arguments, **keywords)

        return call

    for name in indexer.FUNCTIONS:
        monkeypatch.setattr(compat, name, noted(getattr(compat, name)))
    assert_like_the_default("deepseek-v4", GAPS["fp8"])
    assert called == set(indexer.FUNCTIONS)


@pytest.mark.gpu
def test_like_the_default_backend_between_graphs():
    """By default, vLLM does not compile a sparse model, and breaks its graphs at the attention."""
    graphs = {"cudagraph_capture_sizes": [1, 4, 8, 512]}
    assert_like_the_default("deepseek-v3.2", GAPS["bfloat16"], compilation_config=graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["PIECEWISE", "FULL_AND_PIECEWISE"])
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_like_the_default_backend_under_inductor(name, graphs):
    compiled = {"mode": 3, "cudagraph_mode": graphs}
    assert_like_the_default(name, GAPS["bfloat16"], compilation_config=compiled)


def _stream(server, url, request):
    """The events of the answer, once the server is up."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body, kind = json.dumps(request).encode(), {"Content-Type": "application/json"}
    for _ in range(900):
        assert server.poll() is None, "the server has ended"
        try:
            with direct.open(urllib.request.Request(url, body, kind), timeout=300) as answer:
                return [x.decode().removeprefix("data: ").strip() for x in answer if x.strip()]
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
        time.sleep(1)
    raise TimeoutError("the server did not start")


@(pytest.mark.gpu if ON_GPU else pytest.mark.full)  # it starts vLLM three times
def test_a_server_streams(tmp_path, monkeypatch):
    """Its engine is a spawned process, which gets the backend's name by pickle."""
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    port, model, log = free_ports(1)[0], checkpoint("gqa"), tmp_path / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--attention-backend=CUTE", "--host=127.0.0.1", f"--port={port}"]
    command += ["--max-model-len=512", "--max-num-seqs=4", "--max-num-batched-tokens=64"]
    command += ["--kv-cache-memory-bytes=32M", "--gpu-memory-utilization=0.05"]
    command += ["--skip-tokenizer-init", f"--kernel-config={json.dumps(NO_WARM_UPS)}"]
    command += [f"--compilation-config={json.dumps(ONLY_GRAPHS)}" if ON_GPU else "--enforce-eager"]
    (prompt,) = prompts_of(20)
    request = {"model": model, "prompt": prompt, "max_tokens": 6, "temperature": 0}
    request |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        *events, end = _stream(server, f"http://127.0.0.1:{port}/v1/completions", request)
    finally:
        server.terminate()
        server.wait(60)
        print(log.read_text())
    tokens = [x for event in events for x in json.loads(event)["choices"][0]["token_ids"]]
    assert end == "[DONE]" and len(tokens) == 6
    assert log.read_text().count("CUTE runs 2 layers") == 1
    expected = expected_logprobs(model, Generated(prompt, tokens, [], 0))
    regret = expected.amax(-1) - expected[range(6), tokens]  # 0 for transformers' own choice
    assert regret.max() < 3 * GAPS["bfloat16"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_batch_invariance(name, monkeypatch):
    """It comes last, as vLLM replaces PyTorch's operators for the rest of the process."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    options = options_for(MODELS[name]) | SIZES
    with engine(**options) as llm:
        together = generate(llm, PROMPTS[::-1], steps=8)[::-1]  # so the chunks fall elsewhere
        alone = [generate(llm, [prompt], steps=8)[0] for prompt in PROMPTS]
    assert together == alone
