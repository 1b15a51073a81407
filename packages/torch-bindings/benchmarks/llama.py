"""A transformers model shaped like Llama 3 8B, with random weights: our attention beside `sdpa`.

The two take turns on one model. Times are the wall clock's, since the host bounds a decode step.
"""

import time
from collections.abc import Callable, Iterator
from importlib import util
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

NAMES = "sdpa", "cute"
ROUNDS, DECODE_STEPS = 5, 8
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}


class Case(NamedTuple):
    cache: str | None  # that of a decode step; None for prefill
    batch: int
    tokens: int
    padded: bool = False  # on the left, by up to half

    def __str__(self) -> str:
        phase = f"decode, {self.cache} cache" if self.cache else "prefill"
        return f"{phase}, {self.batch} x {self.tokens}{', padded' * self.padded}"

    def mask(self, tokens: int, device: torch.device) -> Tensor:
        padding = torch.arange(self.batch) * (self.tokens // 2 // self.batch) * self.padded
        return (torch.arange(tokens) >= padding[:, None]).long().to(device)


CASES = [
    Case(None, 1, 512),
    Case(None, 1, 8192),
    Case(None, 4, 2048, padded=True),
    Case("dynamic", 1, 512),
    Case("dynamic", 1, 8192),
    Case("dynamic", 16, 2048),
    Case("dynamic", 16, 2048, padded=True),
    Case("static", 1, 512),
    Case("static", 16, 2048, padded=True),
]


def make_model(sizes: dict[str, int], device: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    from cute_attention.integrations.transformers import register

    register()
    config = AutoConfig.for_model("llama", **sizes)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def make_step(model: Any, case: Case) -> Callable[[], Tensor]:
    """Each decode step has a new length, as in `generate`."""
    from transformers import DynamicCache, StaticCache

    config, device = model.config, model.device
    ids = torch.randint(config.vocab_size, (case.batch, case.tokens), device=device)
    capacity = case.tokens + (ROUNDS + 1) * DECODE_STEPS
    mask = case.mask(capacity, device)
    if case.cache is None:
        return lambda: model(ids, attention_mask=mask[:, : case.tokens], logits_to_keep=1).logits
    cache = StaticCache(config, capacity) if case.cache == "static" else DynamicCache(config=config)
    shape = 2, case.batch, config.num_key_value_heads, case.tokens, config.head_dim
    for layer in range(config.num_hidden_layers):
        keys, values = torch.randn(shape, dtype=model.dtype, device=device)
        cache.update(keys, values, layer)
    masks = (mask[:, : end + 1] for end in range(case.tokens, capacity))
    return lambda: model(ids[:, :1], attention_mask=next(masks), past_key_values=cache).logits


@torch.no_grad()
def measure(model: Any, case: Case) -> tuple[dict[str, float], float]:
    """Each one's milliseconds, and the relative difference of their last logits."""
    steps, logits, repeats = {}, {}, DECODE_STEPS if case.cache else 1
    spans: dict[str, list[float]] = {name: [] for name in NAMES}
    for name in NAMES:
        torch.manual_seed(0)
        steps[name] = make_step(model, case)
    for _ in range(ROUNDS + 1):  # the first warms up
        for name in NAMES:
            model.set_attn_implementation(name)
            for _ in range(repeats):
                start = time.perf_counter()
                logits[name] = steps[name]()
                logits[name][0, 0, 0].item()  # `generate` also waits for each step
                spans[name].append(1e3 * (time.perf_counter() - start))
    theirs, ours = (logits[name].float() for name in NAMES)
    times = {name: median(spans[name][repeats:]) for name in NAMES}
    return times, ((ours - theirs).norm() / theirs.norm()).item()


def table(model: Any, cases: list[Case]) -> Iterator[str]:
    yield "| Case | `sdpa`, ms | `cute`, ms | Speed | Logits differ by |\n|---|---:|---:|---:|---:|"
    for case in cases:
        times, difference = measure(model, case)
        theirs, ours = (times[name] for name in NAMES)
        yield f"| {case} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f} | {difference:.3f} |"


def main() -> None:
    if not (torch.cuda.is_available() and util.find_spec("transformers")):
        print("No GPU or no transformers was found: skipped.")
        return
    print(torch.cuda.get_device_name())
    for line in table(make_model(LLAMA_3_8B, "cuda"), CASES):
        print(line, flush=True)


if __name__ == "__main__":
    main()
