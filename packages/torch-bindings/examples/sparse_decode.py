"""A whole decode step of DeepSeek-V3.2's sparse attention, replayed from one CUDA graph.

Random tensors stand in for the model's projections. Without a GPU the step runs on the reference.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import cute_attention as ca

PAGE, INDEX_DIM = 64, 128


class Layer:
    """One layer's caches, and the buffers that a server fills before each step."""

    def __init__(
        self, batch: int, longest: int, heads: int, index_heads: int, k: int, device: str
    ) -> None:
        pages, self.longest, self.k = batch * -(-longest // PAGE), longest, k
        self.sms = 1
        if device != "cpu":
            self.sms = torch.cuda.get_device_properties(device).multi_processor_count
        with torch.device(device):
            self.page_table = torch.randperm(pages, dtype=torch.int32).view(batch, -1)
            self.index_cache = torch.empty(pages, PAGE, 1, INDEX_DIM + 4, dtype=torch.uint8)
            self.mla_cache = torch.empty(pages, PAGE, 656, dtype=torch.uint8)
            self.lengths = torch.zeros(batch, dtype=torch.int32)  # with the new token
            self.slots = torch.full((batch,), -1)  # of the new token; -1 in a padding row
            self.q = torch.zeros(batch, heads, 576, dtype=torch.bfloat16)
            self.kv = torch.zeros(batch, 576, dtype=torch.bfloat16)
            self.index_q = torch.zeros(batch, 1, index_heads, INDEX_DIM).to(torch.float8_e4m3fn)
            self.index_k = torch.zeros(batch, INDEX_DIM, dtype=torch.bfloat16)
            self.weights = torch.zeros(batch, index_heads)

    def step(self) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the chosen slots and the output. Nothing here waits for the GPU."""
        ca.append_indexer_cache(self.index_cache, self.index_k, self.slots)
        ca.append_mla_cache(self.mla_cache, self.kv, self.slots)
        schedule = ca.get_paged_mqa_logits_metadata(self.lengths, PAGE, self.sms)
        requests = self.lengths, self.page_table, schedule, self.longest
        logits = ca.paged_mqa_logits(self.index_q, self.index_cache, self.weights, *requests)
        chosen = ca.topk_indices(
            logits, self.lengths, self.k, page_table=self.page_table, page_size=PAGE
        )
        return logits, chosen, ca.sparse_mla(self.q, self.mla_cache, chosen, scale=192**-0.5)

    def captured(self) -> Callable[[], tuple[Tensor, Tensor, Tensor]]:
        if not self.q.is_cuda:
            return self.step
        self.step()  # loads the kernels
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = self.step()

        def replay() -> tuple[Tensor, Tensor, Tensor]:
            graph.replay()
            return results

        return replay

    def slots_of(self, request: Tensor | int, position: Tensor) -> Tensor:
        return self.page_table[request, position // PAGE] * PAGE + position % PAGE

    def prefill(self, request: int, tokens: int) -> None:
        """Add so many random tokens to a request."""
        device = self.q.device
        slots = self.slots_of(request, self.lengths[request] + torch.arange(tokens, device=device))
        keys = torch.randn(tokens, INDEX_DIM + 576, device=device, dtype=torch.bfloat16)
        ca.append_indexer_cache(self.index_cache, keys[:, :INDEX_DIM], slots)
        ca.append_mla_cache(self.mla_cache, keys[:, INDEX_DIM:], slots)
        self.lengths[request] += tokens

    def next_tokens(self) -> None:
        """Every request that has begun gets one more."""
        active, requests = self.lengths > 0, torch.arange(len(self.q), device=self.q.device)
        self.slots.copy_(self.slots_of(requests, self.lengths).where(active, -1))
        self.lengths += active
        for x in (self.q, self.kv, self.index_q, self.index_k, self.weights):
            x.copy_(torch.randn(x.shape, device=x.device))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = Layer(batch=3, longest=8192, heads=16, index_heads=64, k=2048, device=device)
    step = layer.captured()
    layer.prefill(0, 5000)
    layer.prefill(1, 2046)
    for _ in range(3):
        layer.next_tokens()
        _, chosen, out = step()
        counts = (chosen >= 0).sum(1).tolist()
        print(f"lengths {layer.lengths.tolist()}: {counts} keys chosen, out {tuple(out.shape)}")


if __name__ == "__main__":
    main()
