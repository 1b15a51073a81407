"""The kernels and the calls that a fingerprint covers. They use public names only."""

import random
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch

import cute_attention
import cute_fmha_prefill
import cute_mla_decode
from cute_attention import Alibi, Sigmoid, SoftCap, Variant

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
HALVES = "bfloat16", "float16"
DIMS = [*product((64, 96, 128, 192, 256), repeat=2), (512, 512)]


class EveryHook(Variant):
    def __init__(self, table: torch.Tensor) -> None:
        self.table, self.step = table, 3

    def score(self, score: Any, at: Any) -> Any:
        return score + self.table[at.head, at.key]

    def mask(self, at: Any) -> Any:
        return (at.key + at.request) % self.step != 0

    def statistics(self, lse: Any, at: Any) -> Any:
        return lse + 0.5

    def output(self, value: Any, at: Any) -> Any:
        return value * self.table[at.head, at.channel]


def variants(heads: int) -> dict[str, Any]:
    return {
        "plain": None,
        "cap+alibi": [SoftCap(30), Alibi(torch.ones(heads))],
        "sigmoid": Sigmoid(-1),
        "hooks": EveryHook(torch.ones(heads, 5)),
    }


def kernels(arch: str) -> dict[Any, str]:
    """Every spec, with a label that depends on no private name. Variants get one shape."""
    labels: dict[Any, str] = {}

    def add(specs_of: Callable[..., list[Any]], variant: str = "", **arguments: Any) -> None:
        label = " ".join(map(str, [arch, specs_of.__module__.partition(".")[0], specs_of.__name__]))
        label += "".join(f" {x}" for x in (*arguments.values(), variant) if x != "")
        try:
            specs = specs_of(
                arch, **arguments, **{"variant": variants(1)[variant]} if variant else {}
            )
        except NotImplementedError:
            return
        for i, spec in enumerate(specs):
            labels.setdefault(spec, f"{label} #{i}")

    dtypes = [*((x, x) for x in (*HALVES, E4M3, E5M2)), *product(HALVES, (E4M3, E5M2))]
    for (dtype, kv_dtype), (qk, v) in product(dtypes, DIMS):
        for name in variants(1) if (qk, v, dtype) == (128, 128, HALVES[0]) else ["plain"]:
            shape = {"dtype": dtype, "head_dim": qk, "value_dim": v}
            add(cute_fmha_prefill.kernel_specs, name, kv_dtype=kv_dtype, **shape)
            if dtype == kv_dtype:
                add(cute_fmha_prefill.backward_kernel_specs, name, **shape)
    for dtype in (*HALVES, E4M3):
        for name in variants(1) if dtype == HALVES[0] else ["plain"]:
            add(cute_mla_decode.kernel_specs, name, dtype=dtype)
    for dtype, packed in product(HALVES, (False, True)):
        add(cute_mla_decode.sparse_kernel_specs, dtype=dtype, packed=packed)
    return labels


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: dict[str, Any]


class Draw:
    """Options come from one seed and sizes from another, so that calls differ in size alone."""

    def __init__(self, options: int, sizes: int) -> None:
        self.pick = random.Random(options).choice
        self.size = random.Random(1000 * options + sizes).choice
        self.batch = self.size([1, 2, 7, 40])
        self.tokens = self.size([1, 1, 3, 130, 700])
        self.keys = self.size([64, 500, 3000, 9000])

    def some(self, **options: Any) -> dict[str, Any]:
        return {name: x for name, x in options.items() if self.pick([0, 0, 1])}

    def tensor(self, *shape: int, dtype: str = "int32") -> torch.Tensor:
        """Its rows may be padded. No page of it is ever touched."""
        padding = self.pick([0, 16]) if len(shape) > 1 else 0
        whole = torch.empty(*shape[:-1], shape[-1] + padding, dtype=getattr(torch, dtype))
        return whole[..., : shape[-1]]

    def tokens_of(self, length: int, offsets: str, given: dict[str, Any]) -> tuple[int, ...]:
        """A dense or a ragged tensor's leading axes."""
        if self.pick([False, True]):
            return self.batch, length
        given[offsets] = self.tensor(self.batch + 1)
        return (self.batch * length,)

    def pages(self, lengths: str, given: dict[str, Any]) -> tuple[int, ...]:
        page = self.pick([1, 16, 64, 256])
        width = -(-self.keys // page)
        given |= {"page_table": self.tensor(self.batch, width), lengths: self.tensor(self.batch)}
        return width + 3, page

    def results(self, q: torch.Tensor, width: int, dlpack: bool) -> dict[str, Any]:
        dtype = HALVES[0] if q.itemsize == 1 else str(q.dtype).removeprefix("torch.")
        out = self.tensor(*q.shape[:-1], width, dtype=dtype)
        if dlpack:
            return {"out": out, "workspace": self.tensor(1 << 29, dtype="uint8")}
        return self.some(out=out)


def _attention(draw: Draw, dlpack: bool, trains: bool) -> Call:
    given: dict[str, Any] = {}
    heads, kv_heads = draw.pick([(8, 8), (8, 2), (12, 1), (7, 1)])
    name = draw.pick(["plain"] * 4 + list(variants(1))[: 3 if trains else 4])
    dims = draw.pick(
        [(64, 64), (80, 48), (128, 128), (192, 128), *[(256, 256), (512, 320)] * (not trains)]
    )
    dtype = draw.pick([*HALVES, *[E4M3] * (not trains and dims[0] < 512)])
    dims, dtype = (dims, dtype) if name == "plain" else ((128, 128), HALVES[0])
    kv_dtype = dtype if trains else draw.pick([dtype, dtype, E4M3])
    paged = not trains and draw.pick([False, True])
    keys = (
        draw.pages("seqused_k", given)
        if paged
        else draw.tokens_of(draw.keys, "cu_seqlens_k", given)
    )
    q = draw.tensor(
        *draw.tokens_of(draw.tokens, "cu_seqlens_q", given), heads, dims[0], dtype=dtype
    )
    k, v = (draw.tensor(*keys, kv_heads, dim, dtype=kv_dtype) for dim in dims)
    given |= draw.some(causal=True, window=(100, None), scale=0.3)
    given |= draw.some(
        **{x: draw.tensor(draw.batch) for x in ("seqused_q", "seqused_k", "seqstart_k")}
    )
    if name != "sigmoid":
        given |= draw.some(sink=draw.tensor(heads, dtype=draw.pick([HALVES[0], "float32"])))
        lse = torch.empty(q.shape[:-1])
        given |= draw.some(lse=lse) if dlpack else draw.some(return_lse=True)
    if kv_dtype == E4M3:
        descale = draw.tensor(draw.batch, kv_heads, dtype="float32")
        given |= draw.some(q_descale=torch.ones(()), k_descale=descale, v_descale=torch.ones(1))
    given |= {"q": q, "k": k, "v": v, "variant": variants(heads)[name]}
    if trains:
        return Call(_train, given | draw.some(deterministic=True))
    given |= draw.results(q, dims[1], dlpack) | draw.some(batch_invariant=True)
    given |= draw.some(counter=draw.tensor(1)) if dlpack else {}
    return Call((cute_fmha_prefill if dlpack else cute_attention).attention, given)


def _train(**given: Any) -> list[torch.Tensor]:
    inputs = [given[name].requires_grad_() for name in ("q", "k", "v")]
    results = cute_attention.attention(**given)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [torch.empty(x.shape, dtype=x.dtype) for x in results]
    return [*results, *upstream, *torch.autograd.grad(results, inputs, upstream)]


def _latent(draw: Draw, dlpack: bool, sparse: bool) -> Call:
    given: dict[str, Any] = {}
    name = "plain" if sparse else draw.pick(["plain"] * 4 + list(variants(1)))
    heads, dtype = draw.pick([8, 16, 20, 64, 128]), draw.pick([*HALVES, *[E4M3] * (not sparse)])
    dtype, paged = dtype if name == "plain" else HALVES[0], draw.pick([False, True, True])
    tokens = draw.tokens_of(min(draw.tokens, 130), "cu_seqlens_q", given)
    keys = (
        draw.pages("seqlens", given)
        if paged
        else (draw.keys,)
        if sparse
        else draw.tokens_of(draw.keys, "cu_seqlens_k", given)
    )

    def whole_or_pair(*shape: int) -> Any:
        parts = tuple(draw.tensor(*shape, n, dtype=dtype) for n in draw.pick([(576,), (512, 64)]))
        return parts if len(parts) == 2 else parts[0]

    q, cache = whole_or_pair(*tokens, heads), whole_or_pair(*keys)
    given |= draw.some(scale=0.1, out_scale=2.0, batch_invariant=True) | {"q": q}
    given |= draw.results(q[0] if isinstance(q, tuple) else q, 512, dlpack)
    given |= draw.some(causal=True) if paged else {}
    if name != "sigmoid":
        given |= draw.some(sink=draw.tensor(heads, dtype="float32"))
        given |= (
            draw.some(lse=torch.empty(*tokens, heads)) if dlpack else draw.some(return_lse=True)
        )
    module = cute_mla_decode if dlpack else cute_attention
    if not sparse:
        given |= draw.some(q_descale=torch.ones(1), kv_descale=torch.ones(draw.batch))
        return Call(
            module.mla_decode, given | {"kv_cache": cache, "variant": variants(heads)[name]}
        )
    given["kv"] = draw.pick([cache, draw.tensor(*keys, 656, dtype="uint8")])
    given["indices"] = draw.tensor(*tokens, draw.size([64, 100, 2048]))
    given |= draw.some(topk_length=draw.tensor(*tokens))
    given |= (
        draw.some(max_score=torch.empty(*tokens, heads))
        if dlpack
        else draw.some(return_max_score=True)
    )
    return Call(module.sparse_mla, given)


def _merge(draw: Draw) -> Call:
    shape, dtype = (draw.pick([1, 2, 5]), draw.tokens, 3), draw.pick([*HALVES, "float32"])
    outs, lses = draw.tensor(*shape, 64, dtype=dtype), draw.tensor(*shape, dtype="float32")
    return Call(cute_attention.merge_states, {"outs": outs, "lses": lses, "return_lse": True})


def calls() -> Iterator[tuple[str, Call]]:
    for options, sizes in product(range(24), range(4)):
        dlpack = options % 4 == 3
        yield f"attention {options}.{sizes}", _attention(Draw(options, sizes), dlpack, False)
        yield f"mla_decode {options}.{sizes}", _latent(Draw(options, sizes), dlpack, False)
        if options < 12:
            yield f"training {options}.{sizes}", _attention(Draw(options, sizes), False, True)
            yield f"sparse_mla {options}.{sizes}", _latent(Draw(options, sizes), dlpack, True)
        if options < 4:
            yield f"merge_states {options}.{sizes}", _merge(Draw(options, sizes))
