"""Finds an optimizer that orthogonalizes or whitens a rounded moment.

Gradients often have low rank, and rounding noise has full rank. Evening out a matrix's singular
values makes the noise as large as the signal. Whatever the method, it multiplies the matrix by
itself or decomposes it.
"""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

# The rounded inputs that a value comes from element by element, and `_WHITENED` if it was.
Sources = frozenset[int]
_WHITENED, _NONE = Sources({-1}), Sources()
_DECOMPOSITIONS = {"eigh", "geqrf", "qr", "svd"}


def whitened_outputs(jaxpr: Jaxpr, is_rounded: Sequence[bool]) -> list[bool]:
    """Whether each output is made by whitening one of the rounded inputs."""
    inputs = [Sources({i}) if rounded else _NONE for i, rounded in enumerate(is_rounded)]
    return [sources >= _WHITENED for sources in _follow(jaxpr, inputs)]


def _follow(jaxpr: Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
    # A body takes its call's last operands.
    known: dict[Var, Sources] = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))
    read = lambda v: _NONE if isinstance(v, Literal) else known.get(v, _NONE)
    for eqn in jaxpr.eqns:
        if any(operands := [read(v) for v in eqn.invars]):
            for var, sources in zip(eqn.outvars, _results(eqn, operands), strict=True):
                if getattr(var.aval, "ndim", 0):  # A norm or a step size averages the noise out.
                    known[var] = sources
    return [read(v) for v in jaxpr.outvars]


def _results(eqn: JaxprEqn, operands: list[Sources]) -> list[Sources]:
    count, sources = len(eqn.outvars), _NONE.union(*operands)
    if bodies := [body for body in jaxprs_in_params(eqn.params) if len(body.outvars) == count]:
        branches = (_follow(body, operands) for body in bodies)
        return [_NONE.union(*results) for results in zip(*branches, strict=True)]
    if eqn.primitive.name in _DECOMPOSITIONS:
        sources = _WHITENED
    elif eqn.primitive.name == "dot_general":
        (contracting, _), (batch, _) = eqn.params["dimension_numbers"]
        if contracting and getattr(eqn.outvars[0].aval, "ndim", 0) > len(batch):
            sources = _WHITENED if operands[0] & operands[1] else sources & _WHITENED
    return count * [sources]
