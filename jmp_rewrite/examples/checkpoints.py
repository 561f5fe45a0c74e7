"""Saves a run with Orbax, and refuses to resume it as another run."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

Tree = TypeVar("Tree")


class Checkpoints:
    """A folder that keeps the last step of one run, with the settings that define the run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manager = ocp.CheckpointManager(
            folder.resolve(),
            # Weights hardly compress, and Orbax would hold copies of them to try.
            item_handlers=ocp.PyTreeCheckpointHandler(use_compression=False),
            # The next step overwrites the arrays, so a save must be over by then.
            options=ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False),
        )
        self.step: int = self._manager.latest_step() or 0
        saved = self._manager.metadata(self.step).custom_metadata if self.step else None
        self._settings = dict(saved or {})
        if self.step and not saved:
            warnings.warn(
                f"The run in {folder} does not record its model or its text, so check them. For a "
                "new run, name another --checkpoints folder.",
                stacklevel=2,
            )

    def require(self, settings: Mapping[str, object]) -> None:
        """Checks these against the saved run's, and saves them from now on."""
        for name, value in settings.items():
            if (saved := self._settings.setdefault(name, value)) != value:
                raise ValueError(
                    f"The run in {self.folder} has another {name}: {saved}, not {value}. Resume it "
                    "as it was, or start a new run with another --checkpoints folder."
                )

    def save(self, step: int, state: object) -> None:
        self._manager.save(step, args=ocp.args.PyTreeSave(state), custom_metadata=self._settings)
        self.step = step

    def restore(self, shapes: Tree) -> Tree:
        here = jnp.zeros(()).sharding  # This device, whichever one saved it.
        target = jax.tree.map(lambda x: x.update(sharding=here), shapes)
        how = ocp.checkpoint_utils.construct_restore_args(target)
        return self._manager.restore(self.step, args=ocp.args.PyTreeRestore(target, how))
