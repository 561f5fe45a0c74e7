"""`Policy`: what to rewrite, as a value that can be compared, hashed and stored."""

import dataclasses
import difflib
import json
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_rewrite import _compat
from jmp_rewrite._rewrite.calls import CALLS
from jmp_rewrite._rewrite.op_classes import OP_CLASSES, OpClass

HALF_DTYPES = ("bfloat16", "float16")
FULL_DTYPES = ("float32", "float64")

_DTYPE_NAMES = {
    **dict.fromkeys(["bfloat16", "bf16", "mixed_bfloat16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "f16", "half", "mixed_float16"], "float16"),
    **{name: name for name in (*FULL_DTYPES, "auto")},
}
_JSON_VERSION = 1


def dtype_name(dtype: DTypeLike) -> str:
    """The canonical name of a dtype argument."""
    try:
        name = dtype.lower() if isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if dtype is None or name not in _DTYPE_NAMES:  # NumPy reads None as float64.
        raise ValueError(
            f"Unknown dtype {dtype!r}. Use 'bfloat16' or 'float16', 'auto' for the device's "
            "choice, or 'float32' for no rewrite."
        )
    return _DTYPE_NAMES[name]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Policy:
    """What `autocast` rewrites.

    Args:
        dtype: `"bfloat16"`, `"float16"`, `"auto"` for `preferred_dtype()`, or `"float32"` for no
            rewrite.
        ops: Maps a primitive's name to `"allow"`, `"infer"`, `"clear"` or `"deny"`, over the
            defaults.
        keep_float32: Globs over op paths, such as `"*/lm_head*"`. `explain` shows the paths.
    """

    dtype: str
    ops: Mapping[str, str]
    keep_float32: tuple[str, ...]

    def __init__(
        self,
        *,
        dtype: DTypeLike = "auto",
        ops: Mapping[str, str] = MappingProxyType({}),
        keep_float32: str | Iterable[str] = (),
    ) -> None:
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "ops", MappingProxyType(_checked_ops(ops)))
        object.__setattr__(self, "keep_float32", _checked_globs(keep_float32))

    def __hash__(self) -> int:
        return hash((self.dtype, tuple(self.ops.items()), self.keep_float32))

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{k}={v!r}' for k, v in self._fields().items() if v)})"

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
        except json.JSONDecodeError as error:
            raise ValueError(
                f"The policy is not valid JSON: {error}. Pass the text that to_json() returned."
            ) from None
        if not isinstance(fields, dict) or "version" not in fields:
            raise ValueError('A policy is a JSON object with a "version": see Policy().to_json().')
        if (version := fields.pop("version")) != _JSON_VERSION:
            raise ValueError(
                f"The policy has format version {version!r}, and this release reads version "
                f"{_JSON_VERSION}. Upgrade jmp_rewrite if a later release wrote it."
            )
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(fields.keys() - known):
            raise ValueError(f"Unknown policy field {unknown[0]!r}. The fields are {known}.")
        return cls(**fields)

    def _fields(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "ops": dict(self.ops), "keep_float32": list(self.keep_float32)}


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
    known = {*OP_CLASSES, *CALLS, *_compat.primitive_names()} if ops else set()
    for name, op_class in ops.items():
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            raise ValueError(
                f"Unknown primitive {name!r} in ops."
                + (f" Did you mean {close[0]!r}?" if close else "")
                + " Use the names that jax.make_jaxpr prints, such as 'dot_general', and import"
                " a library's primitive before naming it."
            )
        if op_class not in classes:
            raise ValueError(f"Unknown op class {op_class!r} for {name!r}. Use one of {classes}.")
        if name in CALLS and op_class != OpClass.DENY:
            raise ValueError(
                f"{name!r} is a nested call, which is rewritten op by op and cannot be "
                f"{op_class!r}. Name the ops inside it, or use 'deny' to keep all of it in float32."
            )
    return {name: str(op_class) for name, op_class in sorted(ops.items())}


def _checked_globs(globs: str | Iterable[str]) -> tuple[str, ...]:
    single = isinstance(globs, str | Mapping) or not isinstance(globs, Iterable)
    items: list[Any] = [globs] if single else list(globs)
    for glob in items:
        if not isinstance(glob, str):
            raise TypeError(f"keep_float32 holds globs such as '*/lm_head*', got {glob!r}.")
    return tuple(dict.fromkeys(items))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"The policy gives {repeated[0]!r} twice. Merge the two entries.")
    return dict(pairs)
