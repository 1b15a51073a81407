"""Random shapes that show whether a gain is general. After tuning on them, change `_SEED`."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .attention_cases import dense
from .case import Case
from .latent_cases import sparse_decode
from .serving_cases import serving
from .serving_shapes import MLA, fp8_all, fp8_cache
from .shape import Shape

SHAPES_A_FAMILY = 6
_SEED = 3
_GROUPS = 3, 5, 6, 7, 9, 12  # each family has each of them once
_LATENT_HEADS = 8, 12, 20, 40, 64, 96
_MOST_KEYS = 1 << 19  # of a batch, if every request were as long as the longest
_MOST_PROMPT_TOKENS = 1 << 14


def _between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform."""
    return round(low * (high / low) ** rng.random())


def _ragged(rng: random.Random, requests: int, longest: int) -> list[int]:
    """Odd lengths, down to an eighth of the longest."""
    return [_between(rng, longest // 8, longest) | 1 for _ in range(requests)]


def _decode(rng: random.Random, model: Shape, tokens: int = 1) -> Shape:
    requests = _between(rng, 2, 300)
    keys = _ragged(rng, requests, _between(rng, 700, min(_MOST_KEYS // requests, 65536)))
    return model.of([tokens] * requests, keys)


def _prefill(rng: random.Random, model: Shape) -> Shape:
    requests = _between(rng, 1, 12)
    keys = _ragged(rng, requests, _between(rng, 200, _MOST_PROMPT_TOKENS // requests))
    return model.of(keys, keys)


def _chunk(rng: random.Random, model: Shape) -> Shape:
    requests = _between(rng, 1, 8)
    queries = _ragged(rng, requests, _between(rng, 100, 4096 // requests))
    cached = _ragged(rng, requests, _between(rng, 2048, 32768))
    return model.of(queries, [new + old for new, old in zip(queries, cached, strict=True)])


def _window(rng: random.Random, model: Shape) -> Shape:
    """It is shorter than the longest request, and half of the models have a sink."""
    shape = rng.choice((_decode, _prefill, _chunk))(rng, model)
    return replace(shape, window=_between(rng, 64, shape.max_keys // 2), sink=rng.random() < 0.5)


def _mixed(rng: random.Random, model: Shape) -> Shape:
    steps, chunks = _decode(rng, model), _chunk(rng, model)
    return model.of(steps.queries + chunks.queries, steps.keys + chunks.keys)


_FAMILIES: dict[str, Callable[[random.Random, Shape], Shape]] = {
    "decode": _decode,
    "spec": lambda rng, model: _decode(rng, model, tokens=rng.choice((2, 3, 5, 6))),
    "fp8-cache": lambda rng, model: _decode(rng, fp8_cache(model)),
    "fp8-all": lambda rng, model: _decode(rng, fp8_all(model)),
    "prefill": _prefill,
    "chunk": _chunk,
    "window": _window,
    "mixed": _mixed,
    "mla": lambda rng, model: _decode(rng, model, tokens=rng.choice((1, 1, 2, 3))),
}


def _model(rng: random.Random, family: str, index: int) -> Shape:
    if family == "mla":
        return replace(MLA, heads=_LATENT_HEADS[index])
    kv_heads, dim = rng.choice((1, 2, 4, 8)), rng.choice((64, 128, 128, 256))
    return Shape(heads=kv_heads * _GROUPS[index], kv_heads=kv_heads, qk_dim=dim, v_dim=dim)


def _name(shape: Shape) -> str:
    """It has the most keys and queries of any request."""
    name = f"b{shape.requests}-{shape.max_keys}-q{shape.max_queries}-h{shape.heads}"
    if not shape.is_latent:
        name += f"-{shape.kv_heads}-d{shape.qk_dim}"
    if shape.window:
        name += f"-w{shape.window}"
    return f"{name}-sink" if shape.sink else name


def serving_shapes() -> dict[str, Shape]:
    shapes = {}
    for family, draw in _FAMILIES.items():
        rng = random.Random(f"{family} {_SEED}")  # a new family leaves the others' shapes alone
        for index in range(SHAPES_A_FAMILY):
            shape = draw(rng, _model(rng, family, index))
            shapes[f"held-out-{family}/{_name(shape)}"] = shape
    return shapes


# These were drawn once. Each is the batch, its length, the heads, the KV heads and the head dim.
_UNPAGED = {
    "unpaged": (
        (1, 2601, 8, 1, 64),
        (2, 331, 16, 4, 128),
        (3, 10035, 5, 1, 256),
        (5, 503, 8, 8, 256),
        (13, 2457, 24, 2, 128),
        (17, 1917, 24, 2, 128),
        (31, 1053, 32, 4, 128),
        (65, 503, 24, 2, 128),
    ),
    "fp8": (
        (3, 483, 12, 4, 128),
        (3, 507, 6, 2, 128),
        (2, 11449, 4, 1, 256),
        (12, 2581, 14, 2, 64),
    ),
    "train": (
        (1, 5247, 32, 4, 64),
        (1, 11953, 32, 8, 128),
        (4, 7391, 5, 1, 128),
        (34, 937, 28, 4, 256),
    ),
}
_SPARSE = (1, 20, 2), (9, 16, 1), (22, 64, 2), (128, 64, 1)  # the batch, heads and query tokens


def _unpaged(family: str, batch: int, tokens: int, heads: int, kv_heads: int, dim: int) -> Case:
    if family == "train":
        model = Shape("train", heads=heads, kv_heads=kv_heads, qk_dim=dim, v_dim=dim)
        return serving(model.of([tokens] * batch, [tokens] * batch))
    return dense(batch, tokens, tokens, (heads, kv_heads), (dim, dim), fp8=family == "fp8")


def cases() -> dict[str, Callable[[], Case]]:
    found: dict[str, Callable[[], Case]] = {
        name: partial(serving, shape) for name, shape in serving_shapes().items()
    }
    for family, shapes in _UNPAGED.items():
        for shape in shapes:
            name = "b{}-{}-h{}-{}-d{}".format(*shape)
            found[f"held-out-{family}/{name}"] = partial(_unpaged, family, *shape)
    for batch, heads, tokens in _SPARSE:
        name = f"held-out-sparse/b{batch}-h{heads}-q{tokens}"
        found[name] = partial(sparse_decode, batch, heads, tokens)
    return found
