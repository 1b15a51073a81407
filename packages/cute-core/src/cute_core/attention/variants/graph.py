"""Rewrites a variant's program, so that it takes fewer instructions for each score."""

from functools import cache

from ..mask import UNBOUNDED
from .program import Node, Program, parse
from .values import BOOL, FLOAT, INT

_INEXACT = frozenset(("product", "output"))
_ALONG_ROW = _INEXACT | {"key", "channel"}
_POSITIONS = frozenset(("query", "key"))


class Graph:
    """`down` is the position that a thread has few of: the query, or in a backward pass the key."""

    def __init__(self, program: Program, down: str) -> None:
        self.down = down
        self.nodes: list[Node] = []
        self.inputs: list[frozenset[str]] = []  # the inputs that each node depends on
        self._quotients: dict[int, tuple[int, int]] = {}  # a node's dividend, and a divisor > 0
        moved: list[int] = []
        for op, kind, text, args in program.nodes:
            moved.append(self._add(op, kind, *(moved[arg] for arg in args), text=text))
        self.results = {hook: moved[index] for hook, index in program.results.items()}
        # A factor of every score, which the softmax applies for free.
        self.factor: int | None = None
        if "score" in self.results and not program.replaces_softmax:
            last = self.nodes[self.results["score"]]
            if last.op == "mul" and self._is_size(last.args[1]):
                self.results["score"], self.factor = last.args

    def varies(self, index: int) -> bool:
        return bool(self.inputs[index] & _ALONG_ROW)

    def integer(self, index: int) -> int | None:
        """The node's value, if it is a constant int32."""
        node = self.nodes[index]
        return int(node.text) if (node.op, node.kind) == ("constant", INT) else None

    def is_query_index(self, node: Node) -> bool:
        """Whether it is `query - (seqlen_k - seqlen_q)`, which counts from a request's first."""
        if node.op != "sub" or (shift := self.nodes[node.args[1]]).op != "sub":
            return False
        names = [self.nodes[index].text for index in (node.args[0], *shift.args)]
        return names == ["query", "seqlen_k", "seqlen_q"]

    def _is_size(self, index: int) -> bool:
        return self.nodes[index].op == "abs" and not self.inputs[index]

    def _is_scaled_product(self, node: Node) -> bool:
        is_product = node.op == "mul" and self.nodes[node.args[0]].text == "product"
        return is_product and not self.varies(node.args[1])

    def _is_coordinate(self, index: int) -> bool:
        """A position, or a quotient or remainder of one: two differ by less than `UNBOUNDED`."""
        node = self.nodes[index]
        if (node.op == "input" and node.text in _POSITIONS) or self.is_query_index(node):
            return True
        if index in self._quotients:
            return self._is_coordinate(self._quotients[index][0])
        if node.op != "sub" or (product := self.nodes[node.args[1]]).op != "mul":
            return False
        divisor = self.integer(product.args[1]) or 0
        is_remainder = self._quotients.get(product.args[0]) == (node.args[0], divisor)
        return is_remainder and divisor <= UNBOUNDED // 2

    def _is_natural(self, index: int) -> bool:
        """Whether it is never negative for a score that counts."""
        if index in self._quotients:
            return self._is_natural(self._quotients[index][0])
        node = self.nodes[index]
        return (node.op, node.text) == ("input", "key") or self.is_query_index(node)

    def _constant(self, value: int) -> int:
        return self._add("constant", INT, text=str(value))

    def _quotient(self, dividend: int, divisor: int) -> int:
        """Neighbouring keys mostly agree after the shift, and then share all that follows."""
        twos = (divisor & -divisor).bit_length() - 1
        result = self._add("shr", INT, dividend, self._constant(twos)) if twos else dividend
        if divisor >> twos > 1:
            op = "divide_natural" if self._is_natural(dividend) else "divide_by_constant"
            result = self._write(op, INT, result, self._constant(divisor >> twos))
        if result != dividend:
            self._quotients[result] = dividend, divisor
        return result

    def _compare_distance(self, op: str, left: int, right: int) -> int | None:
        """`a - b <= n` as `a - n <= b`, or the like, so that the subtraction serves a whole row."""
        is_upper = not self.inputs[right] & _POSITIONS
        distance, bound = (left, right) if is_upper else (right, left)
        is_size = self.nodes[distance].op == "abs"
        node = self.nodes[self.nodes[distance].args[0] if is_size else distance]
        if (node.op, node.kind) != ("sub", INT) or self.inputs[bound] & _POSITIONS:
            return None
        sides = {self.inputs[x] & _POSITIONS for x in node.args if self._is_coordinate(x)}
        if sides != {frozenset(["query"]), frozenset(["key"])}:
            return None
        bound = self._add("minimum", INT, bound, self._constant(UNBOUNDED))  # so that none wraps
        bound = self._add("maximum", INT, bound, self._constant(-UNBOUNDED))

        def compare(a: int, b: int) -> int:
            if self.down in self.inputs[a]:
                a = self._add("sub", INT, a, bound)
            else:
                b = self._add("add", INT, b, bound)
            return self._write(op, BOOL, *((a, b) if is_upper else (b, a)))

        a, b = node.args
        if not is_size:
            return compare(a, b)
        return self._add("and" if is_upper else "or", BOOL, compare(a, b), compare(b, a))

    def _add(self, op: str, kind: str, *args: int, text: str = "-") -> int:
        if (op, text) == ("input", "score"):
            product, scale = (self._add("input", FLOAT, text=name) for name in ("product", "scale"))
            return self._add("mul", FLOAT, product, scale)
        # These two change a result's last bit, which only a value as inexact as a score can bear.
        if op == "div" and self.inputs[args[0]] & _INEXACT and not self.varies(args[1]):
            return self._add("mul", FLOAT, args[0], self._add("reciprocal", FLOAT, args[1]))
        if (op, kind) == ("mul", FLOAT):  # (product * a) * b is product * (a * b)
            x, b = args = tuple(sorted(args, key=self.varies, reverse=True))
            if self._is_scaled_product(self.nodes[x]) and not self.varies(b):
                product, a = self.nodes[x].args
                args = product, self._add("mul", FLOAT, a, b)
        if (op, kind) == ("cast", FLOAT) and (inner := self.nodes[args[0]]).op in ("abs", "neg"):
            # On floats, these are free.
            return self._add(inner.op, FLOAT, self._add("cast", FLOAT, *inner.args))
        if (op, kind) == ("floordiv", INT) and (divisor := self.integer(args[1]) or 0) > 0:
            return self._quotient(args[0], divisor)
        if op in ("lt", "le") and (moved := self._compare_distance(op, *args)) is not None:
            return moved
        return self._write(op, kind, *args, text=text)

    def _write(self, op: str, kind: str, *args: int, text: str = "-") -> int:
        own = frozenset([text] if op == "input" else [])
        self.nodes.append(Node(op, kind, text, args))
        self.inputs.append(own.union(*(self.inputs[arg] for arg in args)))
        return len(self.nodes) - 1


@cache
def graph_of(text: str, down: str = "query") -> Graph:
    return Graph(parse(text), down)
