"""What kernels share: each is a primitive that picks its code only when it is lowered.

By then `vmap` and `autocast` have had their say, and the platform, the GPU and the mesh are known.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jmp_rewrite import _compat


def define(
    primitive: Primitive,
    *,
    through_xla: Callable[..., Any],
    choose: Callable[..., Callable[..., Any] | None],
    partition: Callable[..., tuple[Callable[..., Any] | None, Any, Any]],
    sharding_rule: Callable[..., str],
    needs_devices: bool = True,
) -> None:
    """Registers the lowering. Each function also gets the primitive's parameters.

    Args:
        primitive: The primitive.
        through_xla: The same result from plain ops.
        choose: From the platform, the target and the operands' types, to a kernel or `None`.
        partition: From the mesh and the sharded operands, to what runs on a device if that is not
            the primitive, the results' shardings and the operands'.
        sharding_rule: From the operands' types, to how their axes correspond to the results'.
        needs_devices: Without them, a kernel runs only where the shapes are one device's own.
    """
    many = primitive.multiple_results

    def partitioned(avals: Any, params: dict[str, Any]) -> Callable[..., Any]:
        """Runs the kernel on each device's block. XLA would gather an opaque call's operands."""
        abstract_mesh = jax.sharding.get_abstract_mesh()

        def split(mesh: Any, operands: Any, _: Any) -> tuple[Any, ...]:
            fun, result_shardings, operand_shardings = partition(mesh, operands, **params)

            def on_device(*blocks: Any) -> Any:
                # Under an explicit mesh its ops would get shardings, which XLA no longer removes.
                with _compat.without_mesh_axes(abstract_mesh):
                    return fun(*blocks) if fun else primitive.bind(*blocks, **params)

            return mesh, on_device, result_shardings, operand_shardings

        fun = custom_partitioning(lambda *operands: through_xla(*operands, **params))
        fun.def_partition(
            split,
            infer_sharding_from_operands=lambda *arguments: split(*arguments)[2],
            sharding_rule=sharding_rule(avals, **params),
        )
        return fun

    def lower(platform: str | None, ctx: Any, *args: Any, **params: Any) -> Any:
        target = _compat.lowering_target(ctx)
        # An export may be compiled anywhere, and a kernel for another GPU aborts the process.
        possible = not target.for_export and (target.is_local or target.can_partition)
        if not possible or not (kernel := choose(platform, target, ctx.avals_in, **params)):
            return mlir.lower_fun(through_xla, multiple_results=many)(ctx, *args, **params)
        if target.is_local:
            return _compat.lower_unsharded(kernel, _compat.on_one_device(ctx), args, many)
        return _compat.lower_unsharded(partitioned(ctx.avals_in, params), ctx, args, many)

    _compat.lower_with_devices(primitive, needs_devices)
    for platform in (None, "cpu", "cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)
