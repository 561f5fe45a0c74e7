"""Fine-tunes a published Llama in 5 bytes a weight, saves it, and generates from it.

Run it with `python -m jmp_rewrite.examples.finetune`. Run it again with more --steps to resume.
"""

import argparse
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_rewrite as amp

try:
    import orbax.checkpoint as ocp
    from tqdm import tqdm

    from jmp_rewrite.examples import llama
except ModuleNotFoundError as error:
    error.add_note('Install jmp_rewrite with its finetune extra: pip install ".[finetune]"')
    raise

MODEL = "HuggingFaceTB/SmolLM2-135M"
WARMUP_STEPS = 10
TEST_ROWS = 8


class State(NamedTuple):
    params: llama.Params
    opt_state: optax.OptState


def python_manual() -> str:
    """The language reference that `help()` shows, which ships with Python."""
    paragraphs = (p for name in sorted(topics) for p in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))  # Topics overlap, and would leak into the test.


def split_rows(tokens: Sequence[int], length: int, test_rows: int) -> list[np.ndarray]:
    """Test rows and training rows, each of `length` inputs and one more token to predict."""
    count = len(tokens) // (length + 1)
    if count <= test_rows:
        raise ValueError(
            f"The text has {len(tokens):,} tokens, and rows of {length} need at least "
            f"{(test_rows + 1) * (length + 1):,}. Give more --text or a shorter --length."
        )
    rows = np.asarray(tokens[: count * (length + 1)], np.int32).reshape(count, -1)
    return np.split(np.random.default_rng(0).permutation(rows), [test_rows])


def fine_tune(
    model: llama.Llama, weights: llama.Params, rows: list[np.ndarray], args: argparse.Namespace
) -> llama.Params:
    """Trains up to step `args.steps`, from the last checkpoint if there is one."""
    policy = amp.Policy(dtype="bfloat16", memory_budget=args.memory_budget)
    loss = amp.autocast(model.loss, policy=policy, half_inputs=True)
    # It has no end, so a run that is resumed with more steps is the same as one long run.
    rate = optax.linear_schedule(
        args.learning_rate / WARMUP_STEPS, args.learning_rate, WARMUP_STEPS
    )
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))
    optimizer = amp.with_master_weights(amp.with_8bit_state(adamw), bits=24)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state.params, batch)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), opt_state), value

    # From shapes alone, find what can be bfloat16: the matrices, and not the norms' scales.
    test_rows, train_rows = rows
    as_float32 = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, jnp.float32), weights)
    shapes, _ = amp.cast_inputs(loss)(as_float32, test_rows)
    empty = State(shapes, jax.eval_shape(optimizer.init, shapes))
    print(f"Weights and optimizer state take {bytes_a_weight(empty):.2f} bytes a weight, not 12.")

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(args.checkpoints.resolve(), options=options) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            print(f"Resuming from step {done} in {args.checkpoints}.")
            here = jnp.zeros(()).sharding  # This device, whichever one saved it.
            target = jax.tree.map(lambda x: x.update(sharding=here), empty)
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(target))
        else:
            params = jax.tree.map(lambda w, like: jnp.asarray(w, like.dtype), weights, shapes)
            state = State(*amp.set_master_weights(params, optimizer.init(params), weights))
        evaluate = jax.jit(loss)
        test_loss = lambda p: np.mean([evaluate(p, row[None]) for row in test_rows])
        print(f"Test loss at step {done}: {test_loss(state.params):.4f}")
        steps = range(done + 1, args.steps + 1)
        for i in (bar := tqdm(steps, initial=done, total=done + len(steps), unit="step")):
            batch = np.random.default_rng(i).choice(train_rows, args.batch_size)
            state, value = step(state, batch)
            bar.set_postfix(loss=f"{value:.3f}")
            if i % args.save_every == 0 or i == args.steps:
                checkpoints.save(i, args=ocp.args.StandardSave(state))
                checkpoints.wait_until_finished()  # The next step overwrites these arrays.
        if steps:
            print(f"Test loss at step {args.steps}: {test_loss(state.params):.4f}")
    return state.params


def bytes_a_weight(state: State) -> float:
    total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    return total / sum(x.size for x in jax.tree.leaves(state.params))


def generate(model: llama.Llama, params: llama.Params, prompt: list[int], count: int) -> list[int]:
    """The likeliest next token, `count` times, from the half weights and a half cache."""
    decode = amp.autocast(model.decode, dtype="bfloat16", half_inputs=True)
    step = jax.jit(decode, donate_argnums=1)
    shape = model.cache_shape(params, len(prompt) + count)
    cache: Any = jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16)
    tokens, start = list(prompt), 0
    for _ in tqdm(range(count), unit="token", leave=False):
        logits, cache = step(params, cache, np.array([tokens[start:]]), start)
        start = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens


def make_parser() -> argparse.ArgumentParser:
    def positive(kind: type) -> Any:
        def parse(text: str) -> Any:
            if not 0 < (value := kind(text)) < math.inf:
                raise argparse.ArgumentTypeError(f"must be more than 0; got {text}")
            return value

        parse.__name__ = kind.__name__  # For argparse's message.
        return parse

    parser = argparse.ArgumentParser(
        "python -m jmp_rewrite.examples.finetune",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default=MODEL, help="a Llama's name on the Hugging Face hub, or its folder")
    add("--text", type=Path, help="a UTF-8 file to learn, in place of Python's manual")
    add("--checkpoints", type=Path, default="finetuned", help="the folder to save and resume in")
    add("--steps", type=positive(int), default=40, help="the step to stop at")
    add("--save-every", type=positive(int), default=20, help="steps between checkpoints")
    add("--batch-size", type=positive(int), default=2, help="rows in a step")
    add("--length", type=positive(int), default=128, help="tokens in a row")
    add("--learning-rate", type=positive(float), default=1e-4, help="AdamW's, after its warm-up")
    add("--memory-budget", type=float, default=0.5, help="the share of activation memory to use")
    add("--prompt", default='The "with" statement', help="the text to go on from")
    add("--new-tokens", type=positive(int), default=48, help="how many to generate")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        amp.Policy(memory_budget=args.memory_budget)
        text = args.text.read_text("utf-8") if args.text else python_manual()
        model, weights, tokenizer = llama.load(args.model)
        rows = split_rows(tokenizer.encode(text).ids, args.length, TEST_ROWS)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not (prompt := tokenizer.encode(args.prompt).ids):
        parser.error("--prompt needs at least one token")
    params = fine_tune(model, weights, rows, args)
    print(tokenizer.decode(generate(model, params, prompt, args.new_tokens)))


if __name__ == "__main__":
    main()
