"""`Policy`: what to rewrite, as a value that can be compared, hashed and stored."""

import dataclasses
import difflib
import functools
import json
import numbers
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_rewrite import _compat
from jmp_rewrite._devices import device_name
from jmp_rewrite._ir.ops import OPS, OWN_OPS, OpClass
from jmp_rewrite._kernels.attention import BACKENDS

HALF_DTYPES = ("bfloat16", "float16")
FULL_DTYPES = ("float32", "float64")

_DTYPE_NAMES = {
    **dict.fromkeys(["bfloat16", "bf16", "mixed_bfloat16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "f16", "half", "mixed_float16"], "float16"),
    **dict.fromkeys(["float8", "fp8"], "float8"),
    **{name: name for name in (*FULL_DTYPES, "auto")},
}
_ATTENTIONS = ("auto", *BACKENDS, "blocks", "off")
_FIELDS_ADDED = (  # By each version of the JSON format, from 1 on.
    ("dtype", "ops", "keep_float32"),
    ("guards", "attention", "tile_bytes", "force_float8", "keep_bfloat16"),
    ("device", "memory_budget"),
)
_JSON_VERSION = len(_FIELDS_ADDED)
# What other libraries call the products.
_PRIMITIVE_NAMES = {
    **dict.fromkeys(["matmul", "dot", "einsum", "linear", "dense", "mm", "bmm"], "dot_general"),
    **dict.fromkeys(["conv", "conv1d", "conv2d", "conv3d", "convolution"], "conv_general_dilated"),
    "relu": "max",
    "softmax": "exp",
    "sigmoid": "logistic",
}


def dtype_name(dtype: DTypeLike) -> str:
    """The canonical name of a dtype argument."""
    try:
        name = dtype.lower() if isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if dtype is None or name not in _DTYPE_NAMES:  # NumPy reads None as float64.
        raise ValueError(
            f"Unknown dtype {dtype!r}. Use 'bfloat16', 'float16' or 'float8', 'auto' for the "
            "device's choice, or 'float32' for no rewrite."
        )
    return _DTYPE_NAMES[name]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Policy:
    """What `autocast` rewrites.

    Args:
        dtype: `"bfloat16"`, `"float16"`, `"float8"`, `"auto"` for `preferred_dtype()`, or
            `"float32"` for no rewrite.
        ops: Maps a primitive's name to `"allow"`, `"infer"`, `"clear"` or `"deny"`, over the
            defaults.
        keep_float32: Globs over op paths, such as `"*/lm_head*"`. `explain` shows the paths.
        guards: Whether to round only where that is known to be harmless. With `False`, every
            product takes and returns half, as in TensorFlow and PyTorch.
        attention: `"auto"` for the device's best kernel that takes each attention, and blocks of
            rows where none does. `"cudnn"`, `"tokamax"` or `"blocks"` names one, `"xla"` checks
            the extraction on any device, and `"off"` leaves attention as written.
        tile_bytes: With a size, scores that no kernel takes, and logits that only feed a loss, are
            computed in blocks of rows no larger than it. That trades traffic for memory.
        force_float8: Under `"float8"`, globs for matmuls to run in it at any size.
        keep_bfloat16: Under `"float8"`, globs for products to leave in bfloat16.
        device: The device to plan for, if not the default one: a `jax.Device`, or a name such as
            `"H100"`. It is kept as a name.
        memory_budget: A share from 0 to 1 of the activation memory that the gradient would take at
            its peak. The plan recomputes and tiles as little as meets it. 0 asks for the least.
    """

    dtype: str
    ops: Mapping[str, str]
    keep_float32: tuple[str, ...]
    guards: bool
    attention: str
    tile_bytes: int | None
    force_float8: tuple[str, ...]
    keep_bfloat16: tuple[str, ...]
    device: str | None
    memory_budget: float | None

    def __init__(
        self,
        *,
        dtype: DTypeLike = "auto",
        ops: Mapping[str, str] = MappingProxyType({}),
        keep_float32: str | Iterable[str] = (),
        guards: bool = True,
        attention: str = "auto",
        tile_bytes: int | None = None,
        force_float8: str | Iterable[str] = (),
        keep_bfloat16: str | Iterable[str] = (),
        device: Any = None,
        memory_budget: float | None = None,
    ) -> None:
        if not isinstance(guards, bool):
            raise TypeError(f"guards must be True or False, got {guards!r}.")
        if attention not in _ATTENTIONS:
            raise ValueError(f"Unknown attention {attention!r}. Use one of {_ATTENTIONS}.")
        vars(self).update(  # Attributes are frozen.
            dtype=dtype_name(dtype),
            ops=MappingProxyType(_checked_ops(ops)),
            keep_float32=checked_globs("keep_float32", keep_float32),
            guards=guards,
            attention=attention,
            tile_bytes=_checked_size(tile_bytes),
            force_float8=checked_globs("force_float8", force_float8),
            keep_bfloat16=checked_globs("keep_bfloat16", keep_bfloat16),
            device=None if device is None else device_name(device),
            memory_budget=_checked_share(memory_budget),
        )

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """JAX hashes the policy in force for each cache that it looks in."""
        return hash(self.to_json())

    def __repr__(self) -> str:
        defaults = Policy()._fields() | {"dtype": None}
        given = (f"{k}={v!r}" for k, v in self._fields().items() if v != defaults[k])
        return f"Policy({', '.join(given)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy.from_json, (self.to_json(),)

    def to_json(self) -> str:
        """JSON that `Policy.from_json` reads in this release and every later one."""
        return json.dumps({"version": _JSON_VERSION, **self._fields()}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Policy":
        """Reads the output of `to_json`. Fields that are left out take their defaults."""
        if isinstance(text, str):
            text = text.removeprefix("\ufeff")
        try:
            fields = json.loads(text, object_pairs_hook=_without_duplicates)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"The policy is not UTF-8 text: byte {error.start} is "
                f"{error.object[error.start]:#x}. Save the file as UTF-8, or decode it first."
            ) from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"The policy is not valid JSON: {error}. Pass the text that to_json() returned."
            ) from None
        if not isinstance(fields, dict) or "version" not in fields:
            raise ValueError('A policy is a JSON object with a "version": see Policy().to_json().')
        version = fields.pop("version")
        if isinstance(version, bool) or version not in range(1, _JSON_VERSION + 1):
            raise ValueError(
                f"The policy has format version {version!r}, and this release reads versions "
                f"1 to {_JSON_VERSION}. Upgrade jmp_rewrite if a later release wrote it."
            )
        known = [name for added in _FIELDS_ADDED[: int(version)] for name in added]
        if unknown := sorted(fields.keys() - known):
            raise ValueError(
                f"Unknown policy field {unknown[0]!r}. The fields of version {version} are {known}."
            )
        return cls(**fields)

    def _fields(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        plain = {name: list(x) if isinstance(x, tuple) else x for name, x in fields.items()}
        return plain | {"ops": dict(self.ops)}


def half_dtype(policy: Policy) -> jnp.dtype:
    return jnp.dtype("bfloat16" if policy.dtype == "float8" else policy.dtype)


def check_policy(policy: Policy | None) -> None:
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be a Policy, got {policy!r}. For a dtype, write dtype=...; for JSON, "
            "Policy.from_json(...)."
        )


def _checked_ops(ops: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(ops, Mapping):
        raise TypeError(f"ops must map primitive names to classes, like {{'exp': 'deny'}}: {ops!r}")
    classes = [op_class.value for op_class in OpClass]
    calls = _compat.call_names()
    known = {*OPS.keys() - OWN_OPS, *calls, *_compat.primitive_names()} if ops else set()
    for name, op_class in ops.items():
        if name not in known:
            renamed = _PRIMITIVE_NAMES.get(str(name).lower())
            close = [renamed] if renamed else difflib.get_close_matches(str(name), known, n=1)
            raise ValueError(
                f"Unknown primitive {name!r} in ops."
                + (f" Did you mean {close[0]!r}?" if close else "")
                + " Use the names that jax.make_jaxpr prints, such as 'dot_general', and import"
                " a library's primitive before naming it."
            )
        if op_class not in classes:
            raise ValueError(f"Unknown op class {op_class!r} for {name!r}. Use one of {classes}.")
        if name in calls and op_class != OpClass.DENY:
            raise ValueError(
                f"{name!r} is a nested call, which is rewritten op by op and cannot be "
                f"{op_class!r}. Name the ops inside it, or use 'deny' to keep all of it in float32."
            )
    return {name: str(op_class) for name, op_class in sorted(ops.items())}


def _checked_size(size: Any) -> int | None:
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    if size is not None and not (is_number and size >= 1 and size % 1 == 0):
        raise ValueError(f"tile_bytes must be a whole number such as 2**27, or None. Got {size!r}.")
    return size and int(size)


def _checked_share(share: Any) -> float | None:
    is_number = isinstance(share, numbers.Real) and not isinstance(share, bool)
    if share is not None and not (is_number and 0 <= share <= 1):
        raise ValueError(
            "memory_budget is a share from 0 to 1 of the activation memory that the gradient "
            f"takes without it, such as 0.5, and not a count of bytes. Got {share!r}. "
            "explain(step)(*args).memory gives the bytes."
        )
    return None if share is None else float(share)


def checked_globs(field: str, globs: str | Iterable[str]) -> tuple[str, ...]:
    single = isinstance(globs, str | Mapping) or not isinstance(globs, Iterable)
    items: list[Any] = [globs] if single else list(globs)
    for glob in items:
        if not isinstance(glob, str):
            raise TypeError(f"{field} holds globs such as '*/lm_head*', got {glob!r}.")
    return tuple(dict.fromkeys(items))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"The policy gives {repeated[0]!r} twice. Merge the two entries.")
    return dict(pairs)
