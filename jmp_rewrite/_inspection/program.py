"""The function under inspection, and the program that it really runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jmp_rewrite import _boundary, _compat, _switches
from jmp_rewrite._autocast import Autocast, interceptor
from jmp_rewrite._backward.tangent_map import tangent_map_p
from jmp_rewrite._boundary import Traced
from jmp_rewrite._emit.detour import zeros_p
from jmp_rewrite._inputs.tracing import TracedCall
from jmp_rewrite._inspection import fusions
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._ir import build, marks, products
from jmp_rewrite._ir.graph import Builder, Function, Graph, Node, Value, memoized, transform
from jmp_rewrite._ir.interpreter import Runnable
from jmp_rewrite._kernels import attention, float8
from jmp_rewrite._kernels.products import half_product_p
from jmp_rewrite._policy import FULL_DTYPES, Policy

Compiled = Callable[[Sequence[jax.Array]], list[jax.Array]]  # From flat arguments to flat outputs.
# By default XLA skips some roundings, and polishes machine code that here runs a few times only.
_COMPILER_OPTIONS = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 1}
# One node for float8's scaling and cast. It gives the values that the product sees.
_QUANTIZE = Function("quantize", lambda x, dtype, summed: [float8.rounded(x, dtype, summed)])


class Subject(NamedTuple):
    """A call of the function. It is traced and never finished, so state updates are not applied."""

    fun: Callable[..., Any]
    given: Autocast
    wraps: bool  # It is inspected as `autocast(fun)`. Otherwise it calls `autocast` itself.
    abstract: bool = False  # A `jax.ShapeDtypeStruct` stands for an array.
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}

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

    def look(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Program":
        """The program for these arguments, inside an `autocast` if the function needs one."""
        fun, given, subject = self.fun, self.given, self._replace(args=args, kwargs=kwargs)
        wrapped = subject._replace(wraps=True)
        if not self.wraps and _boundary.takes_quantized(fun, args, kwargs):
            # Only `autocast` expands a `Quantized`, so without one it cannot even be traced.
            subject = subject if TracedCall.of(fun, given, args, kwargs).has_its_own else wrapped
        program = subject.trace()
        if not program.subject.wraps and (given.dtype or given.policy) and _is_a_model(program):
            return wrapped.trace()
        return program

    def trace(self, labelled: bool = True) -> "Program":
        """With labels, each op that the rewrite made has the site and the note of its plan."""
        given = self.given
        policies = [given.resolved_policy()] if self.wraps else []

        def overridden(own: Autocast, fun: Callable[..., Any]) -> Callable[..., Any]:
            if not _switches.switched_off():
                policies.append(given.over(own).resolved_policy())
            return _boundary.wrap(fun, given.over(own))

        with marks.labelling(labelled), interceptor(None if self.wraps else overridden):
            traced = self._traced()
        if not policies:  # It calls no `autocast`.
            return self._replace(wraps=True).trace(labelled)
        dtype = "float32" if _switches.switched_off() else policies[0].dtype
        return Program(self, traced, dataclasses.replace(policies[0], dtype=dtype))

    def in_float32(self) -> Traced:
        with _switches.full_precision():
            return self._traced()

    def _traced(self) -> Traced:
        fun = _boundary.wrap(self.fun, self.given) if self.wraps else self.fun
        return _boundary.trace(fun, self.args, self.kwargs, abstract=self.abstract)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    subject: Subject
    traced: Traced
    policy: Policy

    @functools.cached_property
    def graph(self) -> Graph:
        with marks.labelling(True):
            return _expanded(build.restore(self.traced.jaxpr))

    @functools.cached_property
    def visits(self) -> list[Visit]:
        return list(walk(self.graph))

    def under(self, policy: Policy, labelled: bool = True) -> "Program":
        given = dataclasses.replace(self.subject.given, dtype=None, policy=policy)
        return self.subject._replace(given=given).trace(labelled)

    def check_runnable(self, tool: str) -> None:
        if self.policy.dtype in FULL_DTYPES:
            raise ValueError(
                f"{tool} compares half precision with float32, and the dtype here is "
                f"{self.policy.dtype}. Pass dtype='float16' or dtype='bfloat16'."
            )
        if any(isinstance(x, jax.core.Tracer) for x in self.traced.inputs):
            raise TypeError(f"{tool} needs real data. Call it outside jit, grad and vmap.")


def compiled(traced: Traced, graph: Graph | None = None) -> Compiled:
    """The traced function, or a graph of the same inputs, with every rounding kept."""
    run = Runnable(graph) if graph else functools.partial(_compat.eval_jaxpr, traced.jaxpr)
    jitted = jax.jit(run, compiler_options=_COMPILER_OPTIONS)
    return lambda arguments: jitted(*traced.inputs[: traced.closed_over], *arguments)


def _is_a_model(program: Program) -> bool:
    """Whether it is forward code that has an `autocast` around some of its layers only."""
    nodes = (visit.node for visit in program.visits)
    has_others = any(node.is_product and not node.note and not node.kept for node in nodes)
    return has_others and not any(visit.site.backward for visit in program.visits)


@memoized
def _expanded(graph: Graph) -> Graph:
    """Replaces kernels and forward-mode derivatives by the ops that they stand for."""

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.primitive in attention.THROUGH_XLA:
            return fusions.expand(builder, node, inputs)
        if node.primitive is tangent_map_p:
            return builder.inline(_implementation(node), inputs)
        if node.primitive is zeros_p:
            at_its_site = functools.partial(builder.copy, site=node.site, note=node.note)
            return builder.inline(_implementation(node), inputs, at_its_site)
        if node.primitive is half_product_p:
            return _expand_product(builder, node, inputs)
        return builder.copy(node, inputs, bodies=list(map(_expanded, node.bodies)))

    return transform(graph, visit)


def _expand_product(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    product, site, note = node.params["product"], node.site, node.note

    def copy(inner: Node, given: Sequence[Value]) -> Sequence[Value]:
        operands = list(given)
        for i, dtype in enumerate(product.quantized if inner.is_product else ()):
            added = note and note._replace(added=True, operand=i)
            params = dict(dtype=dtype, summed=products.contracting_axes(inner)[i])
            avals = [given[i].aval_in(dtype)]
            (operands[i],) = builder.add(_QUANTIZE, [given[i]], avals, site, added, **params)
        return builder.copy(inner, operands, site=site, note=note)

    return builder.inline(_implementation(node, product=product.unquantized()), inputs, copy)


def _implementation(node: Node, **changes: object) -> Graph:
    assert node.site is not None
    compute = lambda *xs: jax.tree.leaves(node.primitive.impl(*xs, **{**node.params, **changes}))
    with node.site.context.manager:
        return _expanded(build.restore(_compat.trace_body(compute, [v.aval for v in node.inputs])))
