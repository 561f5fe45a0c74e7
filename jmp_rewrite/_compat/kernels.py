"""Lowering a primitive to a kernel, and Pallas.

Private names are imported where they are used, so that losing one costs only its kernel.
"""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive
from jax.interpreters.mlir import lower_fun
from jax.sharding import AbstractMesh

_F = TypeVar("_F", bound=Callable[..., Any])


class Target(NamedTuple):
    device: Any  # Abstract, if the program is for a machine other than this one.
    is_local: bool  # Shapes are one device's own.
    can_partition: bool  # `custom_partitioning` works here.
    for_export: bool


def lower_with_devices(primitive: Primitive, needs_them: bool) -> None:
    """Compiles eager calls of the primitive, and tells its lowering rules the devices."""
    abstract_eval = primitive.abstract_eval

    def traced(*avals: Any, **params: Any) -> Any:
        from jax._src import dispatch

        dispatch.prim_requires_devices_during_lowering.add(primitive)
        return abstract_eval(*avals, **params)

    def eager(*operands: Any, **params: Any) -> Any:
        from jax._src import dispatch

        return dispatch.apply_primitive(primitive, *operands, **params)

    primitive.def_effectful_abstract_eval(traced if needs_them else abstract_eval)
    primitive.def_impl(eager)


def cache_until_cleared(fun: _F) -> _F:
    """Memoizes `fun` until `jax.clear_caches()`, whatever is being traced."""
    from jax._src import util

    return util.cache(trace_context_in_key=False)(fun)


def register_cpu_kernel(name: str, handler: Any) -> None:
    """Raises `JaxRuntimeError` if this jaxlib refuses the handler's FFI version.

    `jax.ffi.register_ffi_target` waits until the CPU backend starts, and a refusal then stops it.
    """
    from jax._src.lib import _jax

    _jax.register_custom_call_target(name, handler, "cpu", api_version=1)


def lowering_target(ctx: Any) -> Target:
    from jax._src import sharding_impls

    axes = ctx.module_context.axis_context
    for_export = ctx.module_context.lowering_parameters.for_export
    devices: Any
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        devices = axes.mesh.devices.ravel() if isinstance(axes.mesh, jax.sharding.Mesh) else []
        is_local = all(n in axes.manual_axes or size == 1 for n, size in axes.mesh.shape.items())
        can_partition = False
    else:
        devices, is_local = axes.device_assignment or [], axes.num_devices == 1
        can_partition = bool(devices) and axes.abstract_mesh is not None and not for_export
    device = devices[0] if len(devices) else get_default_device()
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and abstract.device_kind != device.device_kind:
        device = abstract
    return Target(device, is_local, can_partition, for_export)


@contextlib.contextmanager
def without_mesh_axes(mesh: AbstractMesh) -> Iterator[None]:
    """Leaves any mesh, but keeps its kind of device, which Pallas reads."""
    from jax._src import config

    empty = AbstractMesh((), (), abstract_device=mesh.abstract_device)
    with jax.sharding.use_abstract_mesh(empty), config._check_vma(False):
        yield


def lower_unsharded(fun: Callable[..., Any], ctx: Any, args: Sequence[Any], many: bool) -> Any:
    """Lowers `fun` on types that say nothing of meshes, as a kernel's must."""
    with without_mesh_axes(jax.sharding.get_abstract_mesh()), warnings.catch_warnings():
        # Users cannot act on it: when Triton goes, `triton_can_lower` notices.
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        return lower_fun(fun, multiple_results=many)(ctx.replace(avals_in=avals), *args)


def on_one_device(ctx: Any) -> Any:
    """For local shapes: a context in which a library's `custom_partitioning` has nothing to do."""
    from jax._src import sharding_impls

    axes = ctx.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        local: Any = sharding_impls.SPMDAxisContext(axes.mesh, frozenset(axes.mesh.axis_names))
    elif axes.device_assignment is None:
        local = sharding_impls.ShardingContext(1, (get_default_device(),))
    else:
        return ctx
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=local))


def batch_first(axis: Any, x: Any, dim: int | None) -> Any:
    """Moves a batching rule's axis to the front of `x`, or broadcasts `x` along it."""
    from jax._src.interpreters import batching

    return batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)


def mosaic_architecture() -> tuple[int, int]:
    """The compute capability that Mosaic GPU would generate code for."""
    from jax.experimental.mosaic.gpu import core as mosaic_core
    from jax.experimental.mosaic.gpu import utils

    module: Any = utils if hasattr(utils, "_infer_arch") else mosaic_core  # It moved in JAX 0.11.
    return module._infer_arch()


def triton_can_lower() -> bool:
    """Whether this JAX ships Pallas for Triton and, from 0.11, recognizes the GPU."""
    if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
        return False
    from jax.experimental.pallas import triton

    try:
        return not hasattr(triton, "get_gpu_info") or bool(triton.get_gpu_info())
    except ValueError:
        return False
