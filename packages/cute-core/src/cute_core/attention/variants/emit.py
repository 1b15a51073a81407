"""Puts a variant's hooks into a kernel. Each value is computed once for all that it is the same in.

Without a variant, or without that hook, every function here leaves its values alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ...device.score_tile import ScoreTile
from ...fast_math import LOG2_E, exp2, select, warp_sum
from ...ptx import Value
from . import instructions
from .arguments import ANY_PLACE, Arguments, Place
from .graph import graph_of
from .program import Node
from .values import FLOAT, INT

_TINY = 2.0**-126
_LARGEST_OFFSET = 1 << 16


class _Near(NamedTuple):
    """An integer such as a key: a value that many share, and a constant."""

    base: Value
    offset: int
    is_disjoint: bool = False  # the two have no bit in common, so a shift applies to each alone


class _Evaluation:
    """Inputs are told apart by identity, so pass the same objects again, across no branch."""

    def __init__(
        self, arguments: Arguments, place: Place, down: str = "query", aligns_queries: bool = False
    ) -> None:
        self.arguments = arguments
        self.aligns_queries = aligns_queries  # whether a query's index is a disjoint `_Near`
        self.place = place
        self.graph = graph_of(arguments.text, down)
        self.known: dict[tuple[int, ...], tuple[Any, Any]] = {}  # values, and inputs to keep alive

    def row(self, position: Value, head: Value) -> dict[str, Any]:
        return vars(self.place) | {"query": position + self.place.origin, "head": head}

    def result(self, hook: str, inputs: dict[str, Any]) -> Value:
        return _whole(self.value(self.graph.results[hook], inputs))

    def prepare(self, index: int, inputs: dict[str, Any], seen: set[int]) -> None:
        """Compute all of a node that is the same along the row."""
        if not self.graph.varies(index):
            self.value(index, inputs)
        elif index not in seen:
            seen.add(index)
            for arg in self.graph.nodes[index].args:
                self.prepare(arg, inputs, seen)

    def value(self, index: int, inputs: dict[str, Any]) -> Any:
        used = [inputs[name] for name in sorted(self.graph.inputs[index])]
        if (key := (index, *map(id, used))) not in self.known:
            self.known[key] = self._compute(self.graph.nodes[index], inputs), used
        return self.known[key][0]

    def _compute(self, node: Node, inputs: dict[str, Any]) -> Any:
        op, kind, text, _ = node
        arguments = self.arguments
        if op == "input":
            return inputs[text]
        if op == "constant":
            return instructions.constant(kind, text)
        if op == "number":
            return (arguments.floats if kind == FLOAT else arguments.ints)[int(text)]
        if op == "table":
            return arguments.tables[int(text.split(":")[0])]
        args = [self.value(arg, inputs) for arg in node.args]
        source = self.graph.nodes[node.args[0]].kind
        if op == "size":
            return args[0].sizes[int(text)]
        if op in ("load", "address"):
            steps = zip(args[1:], args[0].strides, strict=True)
            address = sum((Int64(_whole(i)) * stride for i, stride in steps), args[0].start)
            return instructions.load(address, source) if op == "load" else address
        if op in ("add", "sub", "neg") and any(isinstance(arg, _Near) for arg in args):
            bases, offsets = zip(
                *(x[:2] if isinstance(x, _Near) else (x, 0) for x in args), strict=True
            )
            sign = -1 if op != "add" else 1
            offset = sum(offsets[:-1]) + sign * offsets[-1]
            is_disjoint = self.aligns_queries and self.graph.is_query_index(node)
            return _Near(instructions.compute(op, INT, list(bases)), offset, is_disjoint)
        near, constant = args[0], self.graph.integer(node.args[-1])
        if isinstance(near, _Near) and constant is not None:
            if op == "shr" and near.is_disjoint and 0 <= constant < 32:
                return _Near(near.base >> constant, near.offset >> constant, is_disjoint=True)
            if op == "mul" and abs(near.offset * constant) < _LARGEST_OFFSET:
                return _Near(near.base * constant, near.offset * constant)
        if op in ("divide_natural", "divide_by_constant") and constant:
            return instructions.divide_by(_whole(near), constant, op == "divide_natural")
        if op == "cast" and kind == FLOAT and isinstance(args[0], _Near):
            return Float32(args[0].base) + float(args[0].offset)
        if op == "cast":
            return instructions.cast(_whole(args[0]), source, kind)
        return instructions.compute(op, kind, [_whole(arg) for arg in args], arguments.unfused)


def _whole(value: Any) -> Value:
    return value.base + value.offset if isinstance(value, _Near) else value


def _has(arguments: Arguments | None, hook: str) -> bool:
    return arguments is not None and hook in arguments.program.results


def softmax_scale(arguments: Arguments | None, scale: Value) -> Value:
    """The scale of `scorer`'s results, given that of `Q @ K.T`. Both are times log2(e)."""
    if arguments is None or not arguments.program.changes_scores:
        return scale
    if (factor := graph_of(arguments.text).factor) is not None:
        size = _Evaluation(arguments, ANY_PLACE).value(factor, {}) * LOG2_E
        return select(size < 1e-30, 1e-30, size)
    return Float32(1.0 if arguments.program.replaces_softmax else LOG2_E)


def masked_value(arguments: Arguments | None) -> float:
    return 0.0 if _has(arguments, "weight") else -math.inf


def scorer(
    arguments: Arguments | None, place: Any, rows: Sequence[tuple[Value, Value]], scale: Value
) -> Callable[[ScoreTile, Value], ScoreTile]:
    """The score, weight and mask hooks, as a function of a tile of `Q @ K.T` and its first key.

    `rows` are (position, head). Call this before waiting for the MMA: it loads what a whole row
    needs.
    """
    if arguments is None or not any(_has(arguments, x) for x in ("score", "weight", "mask")):
        return lambda scores, first_key: scores
    evaluation = _Evaluation(arguments, place)
    natural = scale * (1 / LOG2_E)
    results = evaluation.graph.results
    inputs = [evaluation.row(*row) for row in rows]
    last = "weight" if "weight" in results else "score"
    for row in inputs:
        row["scale"] = natural
        for hook in sorted(results.keys() & {last, "mask"}):
            evaluation.prepare(results[hook], row, set())

    def change(scores: ScoreTile, first_key: Value) -> ScoreTile:
        first = first_key + scores.column + place.origin
        keys = [_Near(first, scores.offset(i)) for i in range(len(scores.values[0]))]

        def one(value: Value, row: int, index: int) -> Value:
            at = inputs[row] | {"product": value, "key": keys[index]}
            value = evaluation.result(last, at) if last in results else value
            if "mask" in results:
                value = select(evaluation.result("mask", at), value, masked_value(arguments))
            return value

        return scores.map(one)

    return change


def has_predicate(arguments: Arguments | None) -> bool:
    return _has(arguments, "predicate")


def predicate(
    arguments: Any,
    place: Any,
    rows: Sequence[tuple[Value, Value]],
    like: ScoreTile,
    first: Value,
    alignment: int,
    transposed: bool = False,
) -> Callable[[int, int], Value]:
    """Whether a block mask's predicate shows a score, by its row and its index in the row.

    Column 0 is key `first`, and `rows` are (position, head). If `transposed`, they are (key, head),
    and `first` is a position. Counted from the request's first, that key or query is a multiple
    of `alignment`.
    """
    offsets = [like.offset(i) for i in range(len(like.values[0]))]
    is_aligned = offsets[-1] < alignment & -alignment
    down, along = ("key", "query") if transposed else ("query", "key")
    evaluation = _Evaluation(arguments, place, down, aligns_queries=is_aligned and transposed)
    start = first + like.column + place.origin
    columns = [_Near(start, offset, is_aligned and not transposed) for offset in offsets]
    inputs = [vars(place) | {down: row + place.origin, "head": head} for row, head in rows]
    return lambda row, i: evaluation.result("predicate", inputs[row] | {along: columns[i]})


def differentiate(
    arguments: Arguments,
    place: Any,
    rows: Sequence[tuple[Value, Value]],
    products: ScoreTile,
    position: Value,
    scale: Value,
) -> tuple[ScoreTile, list[ScoreTile], ScoreTile]:
    """For the backward pass: the scores, their derivatives, and whether each is visible.

    The last derivative is by the scaled product. Any before it are by the loads that
    `add_gradients` takes.

    The program must come from `with_slope`. `products` is `K @ Q.T`: `rows` are (key, head), and
    column 0 is the query at `position`.
    """
    evaluation = _Evaluation(arguments, place, down="key")
    first = position + products.column + place.origin
    queries = [_Near(first, products.offset(i)) for i in range(len(products.values[0]))]
    shared = vars(place) | {"scale": scale}
    inputs = [shared | {"key": key + place.origin, "head": head} for key, head in rows]

    def results(hook: str) -> ScoreTile:
        def one(product: Value, row: int, index: int) -> Value:
            at = inputs[row] | {"product": product, "query": queries[index]}
            return evaluation.result(hook, at) if _has(arguments, hook) else True

        return products.map(one)

    last = "weight" if arguments.program.replaces_softmax else "score"
    scores = results(last) if _has(arguments, last) else products
    partials = [results(f"partial:{i}") for i in range(arguments.program.learned_loads)]
    return scores, [*partials, results("slope")], results("mask")


def add_gradients(
    arguments: Arguments,
    place: Any,
    rows: Sequence[tuple[Value, Value]],
    position: Value,
    gradients: Sequence[ScoreTile],
    when: Value,
) -> None:
    """Add each load's `gradients` to its tensor's. The rest is as for `differentiate`.

    A whole warp calls this, for one head. Atomics on one address take turns, so a thread first sums
    the neighbours that share an entry, as all distant keys do in a table of distances.
    """
    evaluation = _Evaluation(arguments, place, down="key")
    first = position + gradients[0].column + place.origin
    queries = [_Near(first, gradients[0].offset(i)) for i in range(len(gradients[0].values[0]))]
    inputs = [vars(place) | {"key": key + place.origin, "head": head} for key, head in rows]
    for load, tile in enumerate(gradients):
        name = f"address:{load}"
        if not evaluation.graph.inputs[evaluation.graph.results[name]] & {"query", "key"}:
            total = warp_sum(sum(x for row in tile.values for x in row))
            is_first = when & (cute.arch.lane_idx() == 0)
            instructions.add_to(evaluation.result(name, inputs[0]), total, is_first)
            continue
        for at, values in zip(inputs, tile.values, strict=True):
            addresses = (evaluation.result(name, at | {"query": query}) for query in queries)
            _add_runs(zip(addresses, values, strict=True), when)


def _add_runs(terms: Iterator[tuple[Value, Value]], when: Value) -> None:
    """One atomic for each run of `(address, value)` with equal addresses."""
    last, total = next(terms)
    for address, value in terms:
        if address is last:
            total += value
        else:
            has_moved = address != last
            instructions.add_to(last, total, when & has_moved)
            last, total = address, select(has_moved, value, total + value)
    instructions.add_to(last, total, when)


def statistics(
    arguments: Arguments | None,
    place: Any,
    row: tuple[Value, Value],
    state: tuple[Value, Value],
    is_whole: Value = True,
) -> tuple[Value, Value]:
    """Apply the statistics hook to a row's `state`: the factor of its output, and its LSE.

    A partial result (not `is_whole`) stays as it is. For the output hook's sake, the factor is 0
    only for a row that saw no key.
    """
    factor, lse = state
    if arguments is not None and _has(arguments, "statistics"):
        evaluation = _Evaluation(arguments, place)
        new = evaluation.result("statistics", evaluation.row(*row) | {"statistics": lse})
        factor = select(is_whole & (lse != -math.inf), factor * exp2((lse - new) * LOG2_E), factor)
        lse = select(is_whole, new, lse)
    if changes_output(arguments):
        factor = select((factor == 0.0) & (state[1] != -math.inf), _TINY, factor)
    return factor, lse


def changes_output(arguments: Arguments | None) -> bool:
    return _has(arguments, "output")


def output(
    arguments: Arguments | None,
    place: Any,
    row: tuple[Value, Value],
    values: Sequence[Value],
    channels: tuple[Value, Sequence[int]],
    factor: Value,
) -> list[Value]:
    """Apply the output hook to `values`, which were multiplied by the `factor` of `statistics`.

    `channels` are a first one, and each value's distance to it.
    """
    if arguments is None or not _has(arguments, "output"):
        return list(values)
    evaluation = _Evaluation(arguments, place)
    first = Int32(channels[0] + arguments.first_channel)
    at = evaluation.row(*row)
    changed = (
        evaluation.result("output", at | {"output": value, "channel": _Near(first, offset)})
        for value, offset in zip(values, channels[1], strict=True)
    )
    # No hook revives a row that saw no key, or hides one that is NaN.
    return [select(cute.math.abs(factor) > 0.0, value, factor) for value in changed]
