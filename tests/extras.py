"""The packages of the `test` extra. A test that imports one skips where it is not installed."""

import importlib.util
import traceback

# By import name.
EXTRAS = {
    "chex",
    "diffrax",
    "equinox",
    "flax",
    "haiku",
    "huggingface_hub",
    "hypothesis",
    "jmp",
    "keras",
    "matplotlib",
    "orbax",
    "safetensors",
    "sklearn",
    "tokenizers",
    "tqdm",
}


def missing_extra(error):
    """The extra whose absence raised `error`, or that needs a name which this JAX has removed.

    One that is broken in any other way is not missing.
    """
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package in EXTRAS and importlib.util.find_spec(package) is None:
            return package
    elif isinstance(error, ImportError) and (error.name or "").startswith("jax."):
        *_, (importer, _) = traceback.walk_tb(error.__traceback__)
        package = importer.f_globals["__name__"].partition(".")[0]
        return f"a {package} that supports this JAX" if package in EXTRAS else None
    return None
