"""Small deep models in several spellings, and what the tests of memory budgets read off them."""

import warnings

import jax
import jax.numpy as jnp
import optax
from helpers import normal
from jax import lax

import jmp_rewrite as amp

WIDTH = 16


def weights(layers):
    return normal(0, layers, WIDTH, 4 * WIDTH) / 4, normal(1, layers, 4 * WIDTH, WIDTH) / 16


def rows(count=4096):
    return jax.ShapeDtypeStruct((count, WIDTH), jnp.float32)


def block(x, w):
    return x + jnp.tanh(x @ w[0]) @ w[1]


def unrolled(block):
    def loss(params, x):
        for w in zip(*params, strict=True):
            x = block(x, w)
        return jnp.mean(x**2)

    return loss


def scanned(block, **options):
    def loss(params, x):
        return jnp.mean(lax.scan(lambda x, w: (block(x, w), None), x, params, **options)[0] ** 2)

    return loss


def classifier(params, x):
    """Its logits are most of its memory."""
    logits = block(x, params[0]) @ params[1]
    labels = jnp.arange(len(x)) % logits.shape[1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classifier_weights(classes):
    return jax.tree.map(lambda w: w[0], weights(1)), normal(2, WIDTH, classes) / 4


def within(budget, loss, half_inputs=False, **fields):
    policy = amp.Policy(**{"dtype": "bfloat16", "memory_budget": budget, **fields})
    return amp.autocast(loss, policy=policy, half_inputs=half_inputs)


def report(budget, loss, *args, **fields):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "memory_budget=.* cannot be met")
        return amp.explain(jax.grad(within(budget, loss, **fields)))(*args)


def activations(report):
    """The peak without the arguments and the first one's gradient."""
    memory = report.memory
    return memory.peak - memory.arguments - next(iter(memory.by_argument.values()))


def flops(report):
    return sum(op.flops for op in report.ops)
