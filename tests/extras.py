"""The packages of the `test` extra. A test that imports one skips where it is not installed."""

import importlib.util

# By import name.
EXTRAS = {
    "chex",
    "diffrax",
    "equinox",
    "flax",
    "haiku",
    "hypothesis",
    "jmp",
    "keras",
    "matplotlib",
    "orbax",
    "sklearn",
    "tqdm",
}


def missing_extra(error):
    """The extra whose absence raised `error`, if any. One that is installed but broken is not."""
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package in EXTRAS and importlib.util.find_spec(package) is None:
            return package
    return None
