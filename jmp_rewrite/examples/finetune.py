"""Fine-tunes a published Llama, whole or with LoRA, then exports it and generates from it.

Run it with `python -m jmp_rewrite.examples.finetune`. Run it again with more --steps to resume.
"""

import argparse
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jmp_rewrite as amp

try:
    from jmp_rewrite.examples import corpus, export, llama, loading
    from jmp_rewrite.examples.checkpoints import Checkpoints
    from jmp_rewrite.examples.generation import generate
    from jmp_rewrite.examples.llama import Params
    from jmp_rewrite.examples.published import Published, open_model
except ModuleNotFoundError as error:
    error.add_note('Install jmp_rewrite with its finetune extra: pip install ".[finetune]"')
    raise

MODEL = "HuggingFaceTB/SmolLM2-135M"
WARMUP_STEPS = 10
TEST_ROWS = 8


class State(NamedTuple):
    """What a checkpoint holds. With LoRA, `params` has only the adapters."""

    params: Params
    opt_state: optax.OptState


def has_master_weights(args: argparse.Namespace) -> bool:
    """Adapters are small, so they and their moments stay float32."""
    return args.dtype == "bfloat16" and not args.lora


def make_optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    peak = args.learning_rate or (1e-3 if args.lora else 1e-4)
    # It has no end, so a run that is resumed with more steps is the same as one long run.
    rate = optax.linear_schedule(peak / WARMUP_STEPS, peak, WARMUP_STEPS)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))
    if has_master_weights(args):
        optimizer = amp.with_8bit_state(optimizer)
    if args.accumulate > 1:
        optimizer = optax.MultiSteps(optimizer, args.accumulate).gradient_transformation()
    return amp.with_master_weights(optimizer, bits=24) if has_master_weights(args) else optimizer


def initial_state(
    source: Published,
    optimizer: optax.GradientTransformation,
    checkpoints: Checkpoints,
    args: argparse.Namespace,
) -> tuple[State, Params]:
    """The state, from the last checkpoint if there is one, and the frozen weights."""
    # From shapes alone, find what can be bfloat16: the matrices, and not the norms' scales.
    cast = amp.cast_inputs(source.config.model.loss, dtype=args.dtype)
    shapes, _ = cast(source.config.shapes, np.zeros((1, args.length + 1), np.int32))
    if args.lora:
        frozen = loading.load(source, shapes, args.bits)
        params = dict(adapters=llama.new_adapters(shapes, args.lora))
    else:
        frozen, params = {}, shapes
    init = lambda params: State(params, optimizer.init(params))
    if checkpoints.step:
        print(f"Resuming from step {checkpoints.step} in {checkpoints.folder}.")
        return checkpoints.restore(jax.eval_shape(init, params)), frozen
    if args.lora:
        return init(jax.device_put(params)), frozen
    if not has_master_weights(args) or source.is_bfloat16:
        return init(loading.load(source, shapes)), frozen

    @jax.jit
    def with_all_its_bits(weights: Params) -> State:
        rounded = jax.tree.map(lambda w, like: w.astype(like.dtype), weights, shapes)
        return State(*amp.set_master_weights(*init(rounded), weights))

    return with_all_its_bits(loading.load(source, source.config.shapes)), frozen


def fine_tune(
    source: Published, rows: corpus.Dataset, checkpoints: Checkpoints, args: argparse.Namespace
) -> tuple[State, Params]:
    """Trains up to step `args.steps`. Returns the state and the frozen weights."""
    policy = amp.Policy(dtype=args.dtype, memory_budget=args.memory_budget)
    optimizer = make_optimizer(args)

    @amp.autocast(policy=policy, half_inputs=True)
    def loss(params: Params, frozen: Params, batch: jax.Array) -> jax.Array:
        return source.config.model.loss(frozen | params, batch)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: State, frozen: Params, batch: jax.Array) -> tuple[State, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state.params, frozen, batch)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        value = jnp.where(jnp.isfinite(optax.tree.norm(grads)), value, jnp.nan)
        return State(optax.apply_updates(state.params, updates), opt_state), value

    state, frozen = initial_state(source, optimizer, checkpoints, args)
    weights = sum(x.size for x in jax.tree.leaves(source.config.shapes))
    size = sum(x.nbytes for x in jax.tree.leaves((state, frozen)))
    print(f"Weights and optimizer state take {size / weights:.2f} bytes a weight.")
    evaluate = jax.jit(loss)
    test_loss = lambda p: np.mean([evaluate(p, frozen, row[None]) for row in rows.test])
    done = checkpoints.step
    print(f"Test loss at step {done}: {test_loss(state.params):.4f}")
    steps = range(done + 1, args.steps + 1)
    for step in (bar := tqdm(steps, initial=done, total=done + len(steps), unit="step")):
        for batch in np.split(rows.batch(step, args.accumulate * args.batch_size), args.accumulate):
            state, value = update(state, frozen, batch)
            if not math.isfinite(value):
                raise SystemExit(
                    f"Step {step} is not finite, and was not saved. Lower --learning-rate. If "
                    "it is step 1, the model's own weights are at fault."
                )
            bar.set_postfix(loss=f"{value:.3f}")
        if step % args.save_every == 0 or step == args.steps:
            checkpoints.save(step, state)
    if steps:
        print(f"Test loss at step {args.steps}: {test_loss(state.params):.4f}")
    return state, frozen


def make_parser() -> argparse.ArgumentParser:
    def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
        def parse(text: str) -> float:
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
    add, count = parser.add_argument, positive(int)
    add("--model", default=MODEL, help="a Llama's name on the Hugging Face hub, or its folder")
    add("--text", type=Path, help="a UTF-8 file to learn, in place of Python's manual")
    add("--lora", type=count, metavar="RANK", help="train adapters, and freeze the model")
    add("--bits", type=int, choices=[8, 4], help="quantize the frozen model")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the matmuls")
    add("--checkpoints", type=Path, default="finetuned", help="the folder to save and resume in")
    add("--export", type=Path, metavar="FOLDER", help="write the result for transformers")
    add("--steps", type=count, default=40, help="the step to stop at")
    add("--save-every", type=count, default=20, help="steps between checkpoints")
    add("--batch-size", type=count, default=2, help="rows in a batch")
    add("--accumulate", type=count, default=1, help="batches whose gradients make one step")
    add("--length", type=count, default=128, help="tokens in a row")
    add("--learning-rate", type=positive(float), help="in place of 1e-4, or 1e-3 with --lora")
    add("--memory-budget", type=float, help="the share of activation memory; 0 for the least")
    add("--prompt", default='The "with" statement', help="the text to go on from")
    add("--new-tokens", type=count, default=48, help="the most to generate")
    return parser


def prepare(args: argparse.Namespace) -> tuple[Published, corpus.Dataset, list[int], Checkpoints]:
    """Checks every input, and only then downloads the weights. The list is the prompt."""
    if args.bits and not args.lora:
        raise ValueError("--bits needs --lora RANK: quantized weights cannot be trained.")
    if args.dtype == "float32" and (args.bits or args.memory_budget is not None):
        raise ValueError("--bits and --memory-budget save nothing in float32. Leave out --dtype.")
    amp.Policy(memory_budget=args.memory_budget)
    text = corpus.read_text(args.text) if args.text else corpus.python_manual()
    source = open_model(args.model)
    tokenizer, context = source.tokenizer, source.config.context_length
    if not (prompt := tokenizer.start + tokenizer.encode(args.prompt)):
        raise ValueError("--prompt needs at least one token.")
    if max(args.length, len(prompt) + args.new_tokens) > context:
        raise ValueError(
            f"The model's context is {context:,} tokens. Keep --length within it, and also "
            "--prompt with its --new-tokens."
        )
    rows = corpus.split_rows(tokenizer.encode(text), args.length, TEST_ROWS, tokenizer.start)
    checkpoints = Checkpoints(args.checkpoints)
    if source.repo:  # A folder may move, so only its weights can tell.
        checkpoints.require({"--model": source.repo})
    fixed = "lora", "bits", "dtype", "length", "batch_size", "accumulate"
    checkpoints.require({f"--{name.replace('_', '-')}": getattr(args, name) for name in fixed})
    checkpoints.require({"--text, by its tokens": hashlib.sha256(np.vstack(rows)).hexdigest()[:16]})
    if args.export:
        export.make_folder(args.export)
    source.download()
    checkpoints.require({"--model, by its weights": source.fingerprint()})
    return source, rows, prompt, checkpoints


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        source, rows, prompt, checkpoints = prepare(args)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    state, frozen = fine_tune(source, rows, checkpoints, args)
    params = frozen | state.params
    if args.export:
        opt_state = state.opt_state if has_master_weights(args) else None
        export.export(args.export, source, params, opt_state)
        print(f"Exported to {args.export}.")
    tokens = generate(source.config, params, prompt, args.new_tokens, args.dtype)
    print(source.tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
