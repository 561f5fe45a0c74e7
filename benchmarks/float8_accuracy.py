"""What float8 does to a published model's loss and gradient, and to a training run.

    python -m benchmarks.float8_accuracy

Both models are too small to be eligible, so a policy forces their dense layers in. It needs the
`accuracy` and `examples` extras.
"""

import warnings

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jmp_rewrite as amp
from benchmarks import pretrained
from jmp_rewrite.examples import text


def main() -> None:
    warnings.filterwarnings("ignore", "This device")
    model = pretrained.load("distilgpt2")
    forced = amp.Policy(dtype="float8", force_float8=["*/c_attn/*", "*/c_proj/*", "*/c_fc/*"])
    (exact, expected), (loss, actual) = (
        jax.jit(jax.value_and_grad(lambda p, b, f=f: f(p, b)[0]))(model.params, model.batch)
        for f in (model.loss_fn(), amp.autocast(model.loss_fn(), policy=forced))
    )
    a, e = (np.asarray(ravel_pytree(tree)[0], np.float64) for tree in (actual, expected))
    cosine = a @ e / np.linalg.norm(a) / np.linalg.norm(e)
    print(f"distilgpt2: the loss moves by {loss / exact - 1:+.2%}; gradient cosine {cosine:.4f}")

    policies = amp.Policy(dtype="bfloat16"), amp.Policy(dtype="float8", force_float8="*/dense/*")
    half, float8 = (text.train(policy).test_loss for policy in policies)
    print(f"the example's transformer: test loss {float8:.4f}, against {half:.4f} in bfloat16")


if __name__ == "__main__":
    main()
