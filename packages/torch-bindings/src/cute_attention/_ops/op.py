"""An operation in PyTorch: its registered ops, and the routing of a public function's calls."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.operation import Planner
from cute_core.runtime.tensors import TensorInfo
from cute_core.runtime.unrolled import dict_of, tuple_of, unrolled

from .._runtime.describe import describe, dtype_name
from .._runtime.plans import Plans
from .._runtime.routes import needs_op, refuse_gradients, runs_kernel
from .library import new_result, register
from .schema import Schema

Arguments = Mapping[str, Any]
Results = Mapping[str, Tensor]


class Op:
    """Tensors, options and results go by the names that the operation declares."""

    #: A subclass that has a backward pass gives autograd's formula, and what saves for it.
    backward: Any = None
    save: Any = None

    def __init__(
        self,
        planner: Planner,
        reference: Callable[[Any], Results],
        check_values: Callable[[Any], None] = lambda call: None,
    ) -> None:
        """Both functions take a call that holds tensors. `check_values` is for `validate=True`."""
        self.operation = planner.operation
        self.reference, self.check_values = reference, check_values
        self.name, self.labels = self.operation.name, self.operation.labels
        self.plans = Plans(planner)
        self.schema = Schema(self.operation, writes_out=False)
        self.functional = self._register(self.name, self.schema)
        if "out" in self.operation.result_names:
            self.out_schema = Schema(self.operation, writes_out=True)
            self.writing_out = self._register(f"{self.name}_out", self.out_schema)
        self.call = self._entry_point()

    def _entry_point(self) -> Callable[..., Results]:
        """What a public function calls, with the declared arguments and `validate` as keywords.

        It is written out from the declaration, as passing dicts would slow a repeated call by 10%.
        """
        tensors, options = self.operation.tensors, self.operation.options
        keywords = [f"{name}=None" for name in tensors]
        keywords += [f"{name}={option.default}" for name, option in options.items()]
        return unrolled(
            f"*, {', '.join(keywords)}, variant=PLAIN, validate=False",
            "not (validate or is_compiling())"
            f" and repeat({tuple_of(tensors)}, {tuple_of(options)}, variant)"
            f" or route({dict_of(tensors)}, {dict_of(options)}, variant, validate)",
            PLAIN=PLAIN,
            is_compiling=is_compiling,
            repeat=self.plans.repeat,
            route=self.route,
        )

    def route(
        self, tensors: Arguments, options: Arguments, variant: Bound, validate: bool
    ) -> Results:
        """The results include those that the options ask for."""
        labelled = self.labelled(tensors, variant)
        traced = needs_op(labelled)
        if validate or (traced and not is_compiling() and tensors["q"].is_meta):
            describe(call := self.operation(**tensors, **options, variant=variant))
            if validate:
                self.check_values(call)
        if not (traced or runs_kernel("q", tensors["q"])):
            return self.reference(self.operation(**tensors, **options, variant=variant))
        if self.needs_gradient(labelled):
            return self.call_with_gradient(tensors, options, variant)
        if traced:
            return self.through_op(tensors, options, variant)
        return self.plans.run(tensors, options, variant)

    def labelled(self, tensors: Arguments, variant: Bound) -> Arguments:
        """By the names that errors give them, and with no absent one but `q`."""
        own = {self.labels[n]: x for n, x in tensors.items() if x is not None or n == "q"}
        return own if variant is PLAIN else {**own, **variant.named}

    def needs_gradient(self, labelled: Arguments) -> bool:
        refuse_gradients(self.name, labelled)
        return False

    def call_with_gradient(self, tensors: Arguments, options: Arguments, variant: Bound) -> Results:
        raise NotImplementedError

    def through_op(self, tensors: Arguments, options: Arguments, variant: Bound) -> Results:
        """The op allocates its own workspace, which the compiler then plans."""
        writes_out = "out" in self.schema.returns and tensors.get("out") is not None
        op, schema = (
            (self.writing_out, self.out_schema) if writes_out else (self.functional, self.schema)
        )
        returned = op(*schema.flatten(tensors, options, variant))
        results = dict(
            zip(schema.returns, returned if len(schema.returns) > 1 else [returned], strict=True)
        )
        return {**results, "out": tensors["out"]} if writes_out else results

    def execute(self, tensors: dict[str, Any], options: dict[str, Any], variant: Bound) -> Results:
        """What a registered op does with real tensors."""
        if runs_kernel("q", tensors["q"]):
            return self.plans.run(tensors, options, variant)
        call = self.operation(**tensors, **options, variant=variant)
        return {name: x for name, x in self.reference(call).items() if call.wants(name)}

    def _register(self, name: str, schema: Schema) -> Any:
        real, fake = partial(self._real, schema), partial(self._fake, schema)
        return register(name, schema.text, real, fake, self.backward, self.save)

    def _real(self, schema: Schema, *values: Any) -> Any:
        tensors, options, variant = schema.unflatten(*values)
        if schema is not self.schema:
            refuse_gradients(f"{self.name} with out", self.labelled(tensors, variant))
        return _returned(schema, self.execute(tensors, options, variant), tensors["q"])

    def _fake(self, schema: Schema, *values: Any) -> Any:
        tensors, options, _ = schema.unflatten(*values)
        infos = {
            name: TensorInfo(tuple(x.shape), (), dtype_name(x.dtype))
            for name, x in tensors.items()
            if x is not None
        }
        call = self.operation(**infos, **options)
        results = {
            name: new_result(tensors["q"], shape, getattr(torch, dtype))
            for name, (shape, dtype) in call.results().items()
            if name in schema.returns and call.wants(name)
        }
        return _returned(schema, results, tensors["q"])


def _returned(schema: Schema, results: Results, q: Tensor) -> Any:
    returned = [
        results[n] if n in results else new_result(q, (0,), torch.float32) for n in schema.returns
    ]
    return tuple(returned) if len(returned) > 1 else returned[0]
