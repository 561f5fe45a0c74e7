"""Compiles for an H100 on a machine without one, and reads the cost from the optimized HLO.

It needs the `h100` extra. The figures are the compiler's own: nothing is run or autotuned.
"""

import dataclasses
import functools
import importlib.util
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# An H100 SXM with 80 GB, in the fields of XLA's GpuDeviceInfoProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
# Skips trial compiles of each fusion and the tuning of its machine code. The kernels and buffers
# are settled before either.
_COST_ONLY = {
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


def available() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


@functools.cache
def mesh(gpus: int = 1) -> Mesh:
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ {fields} }} "
        "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }"
    )
    host = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{gpus}", target_config=target
    )
    return Mesh(np.asarray(host.devices), ("gpu",))


def compile(fun: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **flags: Any) -> Any:
    """Compiles `fun` for one H100. Only the shapes and dtypes of `args` are read."""
    on_device = NamedSharding(mesh(), PartitionSpec())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_device), args
    )
    with jax.sharding.use_abstract_mesh(mesh().abstract_mesh):
        lowered = jax.jit(fun, donate_argnums=donate).lower(*shapes)
        # Triton matmuls are only worth comparing once autotuned, so products stay in cuBLAS.
        return lowered.compile({"xla_gpu_enable_triton_gemm": False, **flags})


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    target: str | None  # Of a custom call: cuBLAS, cuDNN, Triton or Mosaic.
    operands: list[str]  # Shapes, such as "bf16[8,1024]".
    results: list[str]
    launches: int  # More than one inside loops.

    @property
    def moved_bytes(self) -> int:
        return self.launches * sum(map(_bytes, self.operands + self.results))


@dataclasses.dataclass(frozen=True)
class Cost:
    temp_bytes: int  # Peak temporaries, from XLA's buffer assignment.
    kernels: list[Kernel]

    @property
    def moved_bytes(self) -> int:
        """The operands and results of every kernel launch, as if no cache held any of them."""
        return sum(kernel.moved_bytes for kernel in self.kernels)

    @property
    def product_dtypes(self) -> Counter[str]:
        """How many cuBLAS and cuDNN calls have each pair of operand dtypes, such as "bf16"."""
        calls = [k for k in self.kernels if re.search("cublas|cudnn", k.target or "")]
        return Counter("*".join(sorted({s.split("[")[0] for s in k.operands[:2]})) for k in calls)


def cost(compiled: Any) -> Cost:
    text = re.sub(r"/\*.*?\*/", "", compiled.as_text())
    blocks = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    computations = {"ENTRY" if entry else name: body for entry, name, body in blocks}
    kernels = list(_kernels(computations, "ENTRY", 1))
    return Cost(compiled.memory_analysis().temp_size_in_bytes, kernels)


def cost_of(fun: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()) -> Cost:
    """`cost(compile(fun, *args))`, without the work that only improves the machine code."""
    return cost(compile(fun, *args, donate=donate, **_COST_ONLY))


def _instructions(body: str) -> Iterator[tuple[str, list[str], str, list[str], str]]:
    pattern = r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$"
    for name, shape, opcode, operands, rest in re.findall(pattern, body, re.MULTILINE):
        shapes = re.findall(r"\w+\[[\d,]*\]", shape)
        yield name, shapes, opcode, re.findall(r"%([\w.-]+)", operands), rest


def _kernels(computations: dict[str, str], name: str, launches: int) -> Iterator[Kernel]:
    shapes = {}
    for result, results, opcode, operands, rest in _instructions(computations[name]):
        shapes[result] = results
        if opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            (body,) = re.findall(r"body=%([\w.-]+)", rest)
            yield from _kernels(computations, body, launches * (int(trips[1]) if trips else 1))
        elif opcode not in _NO_KERNEL:
            reads = [shapes[operand] for operand in operands]
            if opcode == "fusion":
                (fused,) = re.findall(r"calls=%([\w.-]+)", rest)
                reads, results = _touched(computations[fused], reads, results)
            target = re.search(r'custom_call_target="([^"]*)"', rest)
            if target:
                results = [s for s in results if not re.fullmatch(r"[su]8\[\d+\]", s)]  # Scratch.
            distinct = dict(zip(operands, reads, strict=True)).values()
            read = [shape for operand in distinct for shape in operand]
            yield Kernel(result, target and target[1], read, results, launches)


def _touched(
    fused: str, reads: list[list[str]], writes: list[str]
) -> tuple[list[list[str]], list[str]]:
    """Narrows a fusion's operands and results to the slices of a loop's stacks that it touches."""
    instructions = list(_instructions(fused))
    shapes = {name: results for name, results, *_ in instructions}
    reads, writes = list(reads), list(writes)
    for name, index in re.findall(r"%(\S+) = \S+ parameter\((\d+)\)", fused):
        aliases, slices = {name}, []
        for user, results, opcode, operands, _ in instructions:
            if aliases.isdisjoint(operands):
                continue
            if opcode == "bitcast":
                aliases.add(user)
            elif opcode == "dynamic-slice" and operands[0] in aliases:
                slices += results
            elif opcode == "dynamic-update-slice" and operands[0] in aliases:
                stacks = [i for i, s in enumerate(writes) if _bytes(s) == _bytes(results[0])]
                if stacks:  # Updated in place.
                    writes[stacks[0]] = shapes[operands[1]][0]
            else:
                break
        else:
            reads[int(index)] = slices
    return reads, writes


def _bytes(shape: str) -> int:
    dtype, dims = shape.rstrip("]").split("[")
    bits = re.search(r"\d+", dtype)
    return math.prod(int(d) for d in dims.split(",") if d) * (int(bits[0]) if bits else 8) // 8
