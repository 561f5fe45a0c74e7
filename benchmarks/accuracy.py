"""Compares the error of `autocast` with that of casting by hand, on published models.

Run it as `python -m benchmarks.accuracy`. It needs the `accuracy` extra. It fails if an error under
`autocast` is not finite, or is above 1.1 times a finite error by hand.

- By hand is `dtype=` on the Flax class of transformers 4.57, with float32 parameters and loss.
- All the parameters' gradients count as one vector. Outputs at padding are left out.
- In float16, both sides have one loss scale. It starts at 32768, and halves until no side with
  finite outputs has gradients that overflow.
- XLA's excess precision, which may skip a rounding to half, is off unless `--excess-precision`.
- Dropout is off, and BatchNorm uses its stored statistics.

The inputs, outputs and losses are these:

- Decoders get 16 padded sentences, and give logits. The loss is that of the next token.
- Encoders get both halves of each sentence, and give mean-pooled unit embeddings. The loss is the
  cosine distance between the halves.
- T5 gets the first halves, and gives logits. The loss is that of the second halves.
- ViT and ResNet get 24 and 8 crops and flips of scikit-learn's two photos, and give logits.
- Whisper gets two seconds of synthetic voiced sound. The loss is that of four sentences.
"""

import argparse
import dataclasses
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jmp_rewrite as amp
from benchmarks import pretrained, quantized_accuracy, repair

DEFAULT_MODELS = [name for name in pretrained.MODELS if name != "flan-t5-base"]
DTYPES = ("bfloat16", "float16")
MAX_RATIO = 1.1
FIRST_LOSS_SCALE = 2**15


class Result(NamedTuple):
    outputs: jax.Array
    gradients: pretrained.Params


Program = Callable[[pretrained.Batch, int], Result]


@dataclasses.dataclass(frozen=True)
class Row:
    """The relative errors of one quantity against float32: geometric means over the samples."""

    model: str
    dtype: str
    loss_scale: int
    quantity: str
    by_hand: float
    autocast: float
    fused: float  # With attention through "xla". The same as `autocast` if none is taken.
    samples: Sequence[Sequence[float]] = ()  # Those three errors on each, if there are several.

    @property
    def ratio(self) -> float:
        return (
            max(self.autocast, self.fused) / self.by_hand
            if 0 < self.by_hand < math.inf
            else math.nan
        )

    @property
    def standard_error(self) -> float:
        """That of the ratio, from its spread over the samples."""
        if not self.samples or not math.isfinite(self.ratio):
            return math.nan
        by_hand, *ours = np.log(self.samples).T
        ratios = max(ours, key=np.mean) - by_hand
        return self.ratio * float(np.std(ratios, ddof=1)) / math.sqrt(len(ratios))

    @property
    def passed(self) -> bool:
        if not math.isfinite(self.autocast + self.fused):
            return False
        return not math.isfinite(self.by_hand) or self.ratio <= MAX_RATIO

    def markdown(self) -> str:
        errors = [
            f"{e:.2e}" if math.isfinite(e) else "NaN"
            for e in (self.by_hand, self.autocast, self.fused)
        ]
        ratio = f"{self.ratio:.2f}" if math.isfinite(self.ratio) else "-"
        ratio += f" ± {self.standard_error:.2f}" if math.isfinite(self.standard_error) else ""
        cells = [self.model, self.dtype, str(self.loss_scale), self.quantity, *errors, ratio]
        return f"| {' | '.join(cells)} |"

    def record(self) -> dict[str, Any]:
        """The row for JSON, which has no NaN: a figure that is not finite is `None`."""
        fields = dataclasses.asdict(self) | {"ratio": self.ratio, "passed": self.passed}
        finite = lambda x: None if isinstance(x, float) and not math.isfinite(x) else x
        return jax.tree.map(finite, fields)


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference over that of `expected`, taking each tree as one vector."""
    error = norm = 0.0
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error += sum_of_squares(np.subtract(a, e))
        norm += sum_of_squares(np.asarray(e))
    return math.sqrt(error / norm)


def sum_of_squares(x: np.ndarray) -> float:
    # Sums in float64 without a float64 copy of an embedding table.
    return float(np.einsum("i,i", x.ravel(), x.ravel(), dtype=np.float64))


def is_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def program(
    loss_fn: Callable[..., pretrained.LossAndOutputs],
    model: pretrained.Pretrained,
    excess_precision: bool,
) -> Program:
    """A function from a batch and the loss scale to the result, compiled once for all."""

    def step(params: pretrained.Params, batch: pretrained.Batch, opt_state: Any) -> Result:
        gradients, outputs = jax.grad(amp.scaled(loss_fn, opt_state), has_aux=True)(params, batch)
        return Result(outputs, gradients)

    options: dict[str, Any] = {"xla_allow_excess_precision": excess_precision}
    if len(model.samples) == 1:  # Optimizing the machine code takes longer than one run.
        options["xla_backend_optimization_level"] = 0
    compiled = jax.jit(step, compiler_options=options)

    def run(batch: pretrained.Batch, loss_scale: int) -> Result:
        opt_state = amp.with_loss_scaling(optax.identity(), loss_scale).init(model.params)
        return compiled(model.params, batch, opt_state)

    return run


def run_at_shared_scale(
    programs: Sequence[Program], batch: pretrained.Batch, loss_scale: int
) -> tuple[int, list[Result]]:
    """Halves the scale until no gradients overflow, as dynamic loss scaling would."""
    while True:
        results = [run(batch, loss_scale) for run in programs]
        # No scale can repair a forward pass that overflowed.
        overflowed = any(is_finite(r.outputs) and not is_finite(r.gradients) for r in results)
        if not overflowed or loss_scale == 1:
            return loss_scale, results
        loss_scale //= 2


def variants(model: pretrained.Pretrained, dtype: str, excess_precision: bool) -> list[Program]:
    """By hand, under `autocast`, and with attention fused if any is."""
    policies = (amp.Policy(dtype=dtype, attention=kernel) for kernel in ("off", "xla"))
    loss_fns = [model.loss_fn(dtype), *(amp.autocast(model.loss_fn(), policy=p) for p in policies)]
    if not any(row.kernel for row in amp.explain(loss_fns[-1])(model.params, model.batch).fusions):
        del loss_fns[-1]
    return [program(loss_fn, model, excess_precision) for loss_fn in loss_fns]


def measure(name: str, dtypes: Sequence[str], excess_precision: bool) -> Iterator[Row]:
    model = pretrained.load(name)
    in_float32 = program(model.loss_fn(), model, excess_precision)
    programs = {dtype: variants(model, dtype, excess_precision) for dtype in dtypes}
    scales = {dtype: FIRST_LOSS_SCALE if dtype == "float16" else 1 for dtype in dtypes}
    errors = defaultdict(list)
    for batch in model.samples:
        # A GPU or TPU would otherwise round the operands of the reference's products.
        with jax.default_matmul_precision("highest"):
            reference = in_float32(batch, 1)
        for dtype in dtypes:
            scales[dtype], results = run_at_shared_scale(programs[dtype], batch, scales[dtype])
            for quantity, expected, *found in zip(Result._fields, reference, *results, strict=True):
                each = [relative_error(actual, expected) for actual in found]
                errors[dtype, quantity].append([*each[:2], each[-1]])
            del results, found
    for (dtype, quantity), samples in errors.items():
        means = np.exp(np.log(samples).mean(0)).tolist()
        yield Row(name, dtype, scales[dtype], quantity, *means, samples if samples[1:] else ())
    jax.clear_caches()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=pretrained.MODELS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument(
        "--excess-precision",
        action="store_true",
        help="let XLA skip roundings to half precision on both sides, as it does by default",
    )
    parser.add_argument(
        "--repair",
        action="store_true",
        help="instead, check diagnose and calibrate in float16; ignores --dtypes",
    )
    parser.add_argument(
        "--quantized",
        action="store_true",
        help="instead, compare language models' weights in 8 and 4 bits with Qwix's",
    )
    args = parser.parse_args(argv)

    setup = {
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "xla_allow_excess_precision": args.excess_precision,
    }
    print(", ".join(f"{key}: {value}" for key, value in setup.items()), end="\n\n")

    def save(records: list[dict[str, Any]]) -> None:
        if args.json:
            args.json.write_text(json.dumps(setup | {"rows": records}, indent=2) + "\n")

    if args.quantized:
        records, passed = quantized_accuracy.run(args.models or quantized_accuracy.DEFAULT_MODELS)
        save(records)
        return 0 if passed else 1
    if args.repair:
        names = args.models or repair.DEFAULT_MODELS
        records, passed = repair.run(names, relative_error, args.excess_precision)
        save(records)
        return 0 if passed else 1

    print("| model | dtype | loss scale | error of | by hand | autocast | fused | ratio |")
    print("| --- " * 8 + "|")
    rows = []
    for name in args.models or DEFAULT_MODELS:
        for row in measure(name, args.dtypes, args.excess_precision):
            print(row.markdown(), flush=True)
            rows.append(row)
    save([row.record() for row in rows])

    failed = [row for row in rows if not row.passed]
    for row in failed:
        print(
            f"Not finite, or above {MAX_RATIO} times the error by hand: "
            f"{row.model} {row.dtype} {row.quantity}",
            file=sys.stderr,
        )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
