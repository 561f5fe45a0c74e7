"""What the models share: their interface, their data and their loss."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models.layers import DType, Initializer, Tree

Batch = tuple[Any, Any]  # Inputs and integer labels.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(abc.ABC):
    batch_size: int

    @abc.abstractmethod
    def build(self, new: Initializer) -> Tree:
        """The parameters."""

    @abc.abstractmethod
    def batch(self, seed: int = 0) -> Batch:
        """Random inputs and labels, as NumPy arrays."""

    @abc.abstractmethod
    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        """The logits, and the moments that each batch norm used.

        Those are `running` if it is given, else the batch's own. `dtype` casts by hand.
        """

    def init(self, seed: int = 0) -> Tree:
        return self.build(Initializer(seed))

    def shapes(self) -> tuple[Tree, Batch]:
        """The parameters and a batch, with shapes in place of arrays."""
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.batch())
        return self.build(Initializer(None)), batch

    def loss(self, params: Tree, batch: Batch, dtype: DType = None) -> tuple[jax.Array, Tree]:
        """The training loss and the batch's moments."""
        logits, moments = self.apply(params, batch[0], dtype=dtype)
        return cross_entropy(logits, batch[1]), moments


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageModel(Model):
    batch_size: int = 128
    image_size: int = 224
    classes: int = 1000

    def batch(self, seed: int = 0) -> Batch:
        rng = np.random.default_rng(seed)
        shape = (self.batch_size, self.image_size, self.image_size, 3)
        labels = rng.integers(self.classes, size=self.batch_size, dtype=np.int32)
        return rng.standard_normal(shape, np.float32), labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextModel(Model):
    batch_size: int = 8
    length: int = 1024
    vocabulary: int = 32_000
    kernel: str | None = None  # The attention kernel to call by hand.

    def batch(self, seed: int = 0) -> Batch:
        shape = (self.batch_size, self.length + 1)
        tokens = np.random.default_rng(seed).integers(self.vocabulary, size=shape, dtype=np.int32)
        return tokens[:, :-1], tokens[:, 1:]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
