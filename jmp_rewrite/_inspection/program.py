"""The function under inspection, and the program that it really runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jmp_rewrite import _boundary, _compat, _switches
from jmp_rewrite._autocast import Autocast, Inspection, inspection
from jmp_rewrite._backward.tangent_map import tangent_map_p
from jmp_rewrite._inputs.tracing import TracedCall
from jmp_rewrite._inspection import fusions
from jmp_rewrite._inspection.probe import COMPILER_OPTIONS
from jmp_rewrite._ir import build, marks, paths
from jmp_rewrite._ir.graph import Builder, Function, Graph, Node, Value, memoized, transform
from jmp_rewrite._kernels import attention, float8
from jmp_rewrite._kernels.products import half_product_p
from jmp_rewrite._policy import FULL_DTYPES, Policy


class Program(NamedTuple):
    """A traced function. It is never finished, so state updates are not applied."""

    traced: _boundary.Traced
    policy: Policy

    @property
    def arguments(self) -> list[Any]:
        return self.traced.inputs[self.traced.closed_over :]

    def inputs(self, arguments: Sequence[Any]) -> list[Any]:
        return [*self.traced.inputs[: self.traced.closed_over], *arguments]

    def with_derivatives(self) -> Graph:
        """The graph of `Subject.look`, with name stacks that say which pass each op is in."""
        jaxpr = self.traced.jaxpr
        with marks.labelling(True):
            return _expanded(_with_name_stacks(build.restore(jaxpr), build.build(jaxpr)))

    def compiled(self) -> Callable[[Sequence[Any]], list[Any]]:
        """A function of the flat arguments that keeps every rounding."""
        run = functools.partial(_compat.eval_jaxpr, self.traced.jaxpr)
        jitted = jax.jit(run, compiler_options=COMPILER_OPTIONS)
        return lambda arguments: jitted(*self.inputs(arguments))


@dataclasses.dataclass(frozen=True)
class Subject:
    fun: Callable[..., Any]
    given: Autocast
    wraps: bool  # It is inspected as `autocast(fun)`. Otherwise it calls `autocast` itself.

    @classmethod
    def of(
        cls, fun: Callable[..., Any], dtype: DTypeLike | None, policy: Policy | None
    ) -> "Subject":
        """These arguments come first, then those of an `autocast` around or inside `fun`."""
        _boundary.check_callable(fun)
        given = Autocast.checked(dtype, policy)
        inner, outer = _boundary.unwrap(fun)
        if isinstance(outer, Autocast):
            return cls(inner, given.over(outer), wraps=True)
        return cls(fun, given, wraps=False)

    def with_policy(self, policy: Policy) -> "Subject":
        return dataclasses.replace(
            self, given=dataclasses.replace(self.given, dtype=None, policy=policy)
        )

    def look(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], abstract: bool = False
    ) -> tuple["Subject", Program, Graph]:
        """Finds out whether the function needs wrapping, and reads its program.

        Each node that the rewrite made has the site and the note that the plan gave it.
        """
        if self._needs_wrapping(args, kwargs):
            return dataclasses.replace(self, wraps=True).look(args, kwargs, abstract)
        with marks.labelling(True):
            program, calls_autocast = self._trace(args, kwargs, abstract)
            graph = _expanded(build.restore(program.traced.jaxpr))
        has_arguments = self.given.dtype or self.given.policy
        if self.wraps or (calls_autocast and not (has_arguments and _is_a_model(graph))):
            return self, program, graph
        return dataclasses.replace(self, wraps=True).look(args, kwargs, abstract)

    def trace(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], abstract: bool = False
    ) -> Program:
        return self._trace(args, kwargs, abstract)[0]

    def reference(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
        """The same function with the rewrite off."""
        subject = dataclasses.replace(self, wraps=self.wraps or self._needs_wrapping(args, kwargs))
        with _switches.full_precision():
            return Program(_boundary.trace(subject._whole(), args, kwargs), Policy(dtype="float32"))

    def _needs_wrapping(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether it cannot even be traced without: only `autocast` expands a `Quantized`."""
        if self.wraps or not _boundary.takes_quantized(self.fun, args, kwargs):
            return False
        return not TracedCall.of(self.fun, self.given, args, kwargs).has_its_own

    def _whole(self) -> Callable[..., Any]:
        return _boundary.wrap(self.fun, self.given) if self.wraps else self.fun

    def _trace(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], abstract: bool
    ) -> tuple[Program, bool]:
        found = Inspection(self.given)
        with contextlib.nullcontext() if self.wraps else inspection(found):
            traced = _boundary.trace(self._whole(), args, kwargs, abstract=abstract)
        policy = (
            self.given.resolved_policy() if self.wraps else next(iter(found.policies), Policy())
        )
        if _switches.switched_off():
            policy = dataclasses.replace(policy, dtype="float32")
        return Program(traced, policy), bool(found.policies)


def check_runnable(program: Program, caller: str) -> None:
    if program.policy.dtype in FULL_DTYPES:
        raise ValueError(
            f"{caller} compares half precision with float32, and the dtype here is "
            f"{program.policy.dtype}. Pass dtype='float16' or dtype='bfloat16'."
        )
    if any(isinstance(x, jax.core.Tracer) for x in program.traced.inputs):
        raise TypeError(f"{caller} needs real data. Call it outside jit, grad and vmap.")


def _is_a_model(graph: Graph) -> bool:
    """Whether it is forward code that has an `autocast` around some of its layers only."""
    located = list(paths.locate(graph))
    has_others = any(node.is_product and not node.note and not node.kept for node, _ in located)
    return has_others and not any(site.backward for _, site in located)


@memoized
def _with_name_stacks(labelled: Graph, as_traced: Graph) -> Graph:
    """A label gives an op its place in the user's code, and hides the transformations since."""
    twins = dict(zip(labelled.nodes, as_traced.nodes, strict=True))

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        twin = twins[node]
        site = node.site and twin.site and node.site._replace(name_stack=twin.site.name_stack)
        bodies = list(map(_with_name_stacks, node.bodies, twin.bodies))
        return builder.copy(node, inputs, site=site, bodies=bodies)

    return transform(labelled, visit)


@memoized
def _expanded(graph: Graph) -> Graph:
    """Replaces kernels and forward-mode derivatives by the ops that they stand for."""

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.primitive in attention.THROUGH_XLA:
            return fusions.expand(builder, node, inputs)
        if node.primitive not in (tangent_map_p, half_product_p):
            return builder.copy(node, inputs, bodies=list(map(_expanded, node.bodies)))

        params = dict(node.params)
        quantized: Sequence[Any] = ()
        if node.primitive is half_product_p:
            params["product"], quantized = (
                params["product"].unquantized(),
                params["product"].quantized,
            )

        def compute(*operands: Any) -> Sequence[Any]:
            return jax.tree.leaves(node.primitive.impl(*operands, **params))

        def copy(inner: Node, operands: Sequence[Value]) -> Sequence[Value]:
            source = inner if node.primitive is tangent_map_p else node
            if quantized and inner.is_product:
                operands = [
                    _quantized(builder, node, i, *x, inner.params["dimension_numbers"][0][i])
                    for i, x in enumerate(zip(operands, quantized, strict=True))
                ]
            return builder.copy(inner, operands, site=source.site, note=source.note)

        assert node.site is not None
        with node.site.context.manager:
            body = build.restore(_compat.trace_body(compute, [v.aval for v in node.inputs]))
        return builder.inline(_expanded(body), inputs, copy)

    return transform(graph, visit)


def _quantized(
    builder: Builder, product: Node, operand: int, value: Value, dtype: Any, summed: Sequence[int]
) -> Value:
    """One node for the scaling and the cast. It gives the values that the product sees."""
    note = product.note and product.note._replace(added=True, operand=operand)
    quantize = Function("quantize", lambda x, summed: [float8.rounded(x, dtype, summed)])
    return builder.add(
        quantize, [value], [value.aval_in(dtype)], product.site, note, summed=summed
    )[0]
