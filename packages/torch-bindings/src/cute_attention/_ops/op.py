"""An operation in PyTorch: its registered ops, and the routing of a public function's calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling

from cute_core.attention.variants.binding import PLAIN
from cute_core.operation import Planner
from cute_core.runtime.unrolled import dict_of, tuple_of, unrolled

from .._runtime.describe import describe
from .._runtime.plans import Call, Plans
from .._runtime.routes import needs_op, no_backward_pass, requiring_gradient, runs_kernel
from .registered import Arguments, RegisteredOp, Results
from .validate import check_values


class Op:
    """Tensors, options and results go by the names that the operation declares."""

    #: A subclass that has a backward pass gives autograd's formula, and what saves for it.
    backward: Any = None
    save: Any = None

    def __init__(
        self,
        planner: Planner,
        reference: Callable[[Any], Results],
        cache: str = "k",
        lengths: str = "seqused_k",
    ) -> None:
        """`reference` takes a call that holds tensors. The two names are for `check_values`."""
        self.operation, self.reference = planner.operation, reference
        self.check_values = partial(check_values, cache=cache, lengths=lengths)
        self.plans = Plans(planner, self.route)
        self.functional = RegisteredOp(
            self.operation, self.execute, backward=self.backward, save=self.save
        )
        if "out" in self.functional.returns:
            self.writing_out = RegisteredOp(self.operation, self.execute, writes_out=True)
        self.with_options = self._entry_point()

    def _entry_point(self) -> Callable[..., Call]:
        """A public function calls `with_options(causal=causal, ..., validate=validate)(q=q, ...)`.

        Both steps are written out from the declaration, as passing dicts would slow a repeated call
        by 10%. They are two because Python passes more than 15 keywords through a dict.
        """
        options = self.operation.options
        keywords = ", ".join(f"{name}={option.default}" for name, option in options.items())
        return unrolled(
            f"{keywords}, variant=PLAIN, validate=False",
            "not (validate or is_dynamo_compiling())"  # a repeater notices other tracers itself
            f" and repeater({tuple_of(options)}, variant)"
            f" or partial(route_tensors, {dict_of([*options, 'variant'])}, validate)",
            PLAIN=PLAIN,
            is_dynamo_compiling=is_dynamo_compiling,
            repeater=self.plans.repeater,
            partial=partial,
            route_tensors=self._route_tensors,
        )

    def with_options_and(self, arguments: Arguments) -> Callable[..., Call]:
        """`with_options`, for a call that has these tensors and options too."""
        tensors = {name: x for name, x in arguments.items() if name in self.operation.tensors}
        options = {name: x for name, x in arguments.items() if name not in tensors}
        return lambda **usual: partial(self.with_options(**usual, **options), **tensors)

    def _route_tensors(self, options: Arguments, validate: bool, **tensors: Any) -> Results:
        return self.route({**dict.fromkeys(self.operation.tensors), **tensors, **options}, validate)

    def route(self, arguments: Arguments, validate: bool = False) -> Results:
        """The results include those that the options ask for."""
        q, declared = arguments["q"], self.operation.tensors.items()
        labelled = {x.label: arguments[n] for n, x in declared if arguments[n] is not None}
        labelled = {"q": q, **labelled, **arguments["variant"].named}
        traced = needs_op(labelled)
        if validate or (traced and not is_compiling() and q.is_meta):
            describe(self.operation(**arguments))
        if validate:
            self.check_values(arguments)
        if not (traced or runs_kernel("q", q)):
            return self.reference(self.operation(**arguments))
        if name := requiring_gradient(self.operation.name, labelled):
            return self.call_with_gradient(arguments, name)
        if traced:
            return (self.functional if arguments["out"] is None else self.writing_out)(arguments)
        return self.plans.run(arguments)

    def call_with_gradient(self, arguments: Arguments, name: str) -> Results:
        """`name` is that of the first tensor which requires one."""
        no_backward_pass(self.operation.name, name)

    def execute(self, arguments: Arguments) -> Results:
        """What a registered op does with real tensors."""
        if runs_kernel("q", arguments["q"]):
            return self.plans.run(arguments)
        call = self.operation(**arguments)
        return {name: x for name, x in self.reference(call).items() if call.wants(name)}
