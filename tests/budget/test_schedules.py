"""What a budget recomputes and tiles, from shapes alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from budget_cases import (
    activations,
    block,
    classifier,
    classifier_weights,
    flops,
    report,
    rows,
    scanned,
    unrolled,
    weights,
    within,
)
from helpers import equations, normal
from jax import lax
from jax.sharding import PartitionSpec as P

from jmp_rewrite._budget import profiles
from jmp_rewrite._budget.schedules import END, Schedule, corners, frontier

PARAMS, X = weights(12), rows()
MODELS = {
    "inline": unrolled(block),
    "jit_calls": unrolled(jax.jit(block)),
    "one_jit": jax.jit(unrolled(block)),
    "scan": scanned(block),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extended] * ("jit" in n)) for n in MODELS]
)
def test_a_lower_budget_is_met_with_more_work(name):
    budgets = 1, 0.7, 0.4, 0
    reports = [report(budget, MODELS[name], PARAMS, X) for budget in budgets]
    shares = [activations(r) / activations(reports[0]) for r in reports]
    work = [flops(r) / flops(reports[0]) for r in reports]
    assert 0.55 < shares[1] <= 0.7 and 0.25 < shares[2] <= 0.4 and shares[3] < shares[2]
    assert work == sorted(set(work))
    assert work[1] < 1.1  # A checkpoint on every layer runs one product of six again.


@pytest.mark.sweep
@pytest.mark.parametrize("spelling", [unrolled, scanned])
@pytest.mark.parametrize("layers", [16, 17])
def test_it_nests_past_a_checkpoint_on_every_layer(spelling, layers):
    by_hand = report(None, spelling(jax.checkpoint(block)), weights(layers), X)
    least = report(0, spelling(jax.jit(block)), weights(layers), X)
    assert activations(least) < 0.75 * activations(by_hand)
    assert flops(least) < 1.5 * flops(by_hand)


def test_a_convolutional_net_that_only_narrows_is_cut_too():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.silu(lax.conv(x, kernel, (1, 1), "VALID"))
        return jnp.mean(x**2)

    args = [normal(0, 8, 8, 3, 3)] * 10, jax.ShapeDtypeStruct((16, 8, 32, 32), "float32")
    assert activations(report(0.7, loss, *args)) <= 0.7 * activations(report(None, loss, *args))


def test_the_share_is_of_the_whole_gradient_and_not_of_its_pieces_sum():
    """Each layer's operand is a concatenation, which its neighbors' share."""

    def loss(kernels, x):
        for kernel in kernels:
            x = jnp.concatenate([x, jax.nn.relu(x * kernel[:, 0]) @ kernel], -1)
        return jnp.mean(x**2)

    args = [shaped((16 * n, 16)) for n in range(1, 7)], rows()
    assert activations(report(0.85, loss, *args)) <= 0.85 * activations(report(None, loss, *args))


def test_the_layers_inside_a_shard_map_are_recomputed():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    gathered = lambda x, w: block(x, [lax.all_gather(part, "x", tiled=True) for part in w])
    body = lambda params, x: lax.pmean(unrolled(gathered)(params, x), "x")
    loss = jax.shard_map(body, mesh=mesh, in_specs=(P(None, "x"), P("x")), out_specs=P())
    whole, half = (report(budget, loss, weights(6), X).memory.saved for budget in (None, 0.6))
    assert 0.3 * whole < half <= 0.6 * whole


def test_the_share_is_of_the_gradient_that_is_taken():
    """The frozen layers save nothing, so recomputing them would gain nothing."""
    deep = unrolled(jax.jit(block))

    def loss(trained, frozen, x):
        for w in zip(*frozen, strict=True):
            x = jax.jit(block)(x, w)
        return deep(trained, x)

    whole, part = (report(budget, loss, weights(8), weights(16), X) for budget in (None, 0.6))
    assert activations(part) <= 0.6 * activations(whole)
    assert all(int(row.path.rpartition(":")[2]) >= 32 for row in part.memory.recomputed)


def shaped(shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def tiles(report):
    return [row.reason for row in report.fusions if row.kernel == "tiles"]


def test_tiles_are_as_large_as_the_budget_allows():
    args = classifier_weights(2048), X
    whole, mild, tight = (report(budget, classifier, *args) for budget in (None, 0.6, 0.15))
    assert activations(mild) <= 0.6 * activations(whole)
    assert activations(tight) <= 0.15 * activations(whole)
    (large,), (small,) = ([int(reason.split()[3]) for reason in tiles(r)] for r in (mild, tight))
    assert large > small


def test_of_layers_that_save_alike_it_recomputes_those_with_fewer_flops():
    """Those layers also move more bytes, so only FLOPs speak for them."""

    def layer(x, kernel):
        conv = lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME")
        y = conv(x, kernel)
        y = y if kernel.shape[-1] > 1 else y + x.mean(0)
        return x + conv(jnp.tanh(y), kernel[:, :, :1, :1])

    def loss(kernels, x):
        return jnp.mean(functools.reduce(jax.jit(layer), kernels, x) ** 2)

    kernels = [jax.ShapeDtypeStruct((256, 256, n, n), "float32") for n in (5, 5, 5, 1, 1, 1, 5)]
    x = jax.ShapeDtypeStruct((256, 256, 32, 32), "float32")
    whole, part = (report(budget, loss, kernels, x) for budget in (None, 0.85))
    assert activations(part) <= 0.85 * activations(whole)
    assert flops(whole) < flops(part) < 1.02 * flops(whole)


def test_memory_falls_as_the_budget_does():
    args = ([shaped((256, 256))] * 2, shaped((256, 8192))), shaped((2048, 256))
    peaks = [report(b, classifier, *args).memory.peak for b in (None, 0.7, 0.45, 0.3, 0.15, 0)]
    assert peaks == sorted(peaks, reverse=True) and len(set(peaks)) >= 5
    by_hand = (report(None, classifier, *args, tile_bytes=2**n).memory.peak for n in (20, 22))
    assert peaks[-1] <= 1.02 * min(by_hand)


def test_zero_tiles_a_loss_that_is_small_beside_what_must_be_held():
    def loss(params, x):
        noise = lax.rng_uniform(0.0, 1.0, (*x.shape, 512))  # It is never recomputed.
        return classifier(params, x + jnp.sin(noise * params[1][0, 0]).mean(-1))

    args = classifier_weights(1024), X
    least, by_hand = report(0, loss, *args), report(None, loss, *args, tile_bytes=2**21)
    assert tiles(least) and least.memory.peak <= 1.02 * by_hand.memory.peak


WIDE_HEAD = ([shaped((4096, 16)), shaped((16, 4096))], shaped((4096, 2**17))), shaped((4096, 4096))


def test_zero_does_not_multiply_the_time_for_little_of_the_whole_steps_memory():
    """Each tile reads the head, and adds to its gradient. Those two are most of the memory."""
    (reason,) = tiles(report(0, classifier, *WIDE_HEAD))
    assert 128 <= int(reason.split()[3]) <= 256


@pytest.mark.filterwarnings("error")
def test_the_gradient_that_tiles_sum_is_no_activation():
    jax.eval_shape(jax.grad(within(0.45, classifier)), *WIDE_HEAD)


def test_a_mild_budget_takes_two_tiles():
    assert tiles(report(0.7, classifier, classifier_weights(2048), X)) == [
        "in blocks of 2048 of its 4096 rows"
    ]


def test_a_report_shows_the_tiles_of_a_head_over_a_gibibyte():
    params = [shaped((4096, 16)), shaped((16, 4096))], shaped((4096, 2**17))
    assert tiles(report(0.3, classifier, params, shaped((2**15, 4096))))


def test_the_users_tiles_stay():
    args = classifier_weights(2048), X
    own, least = (report(budget, classifier, *args, tile_bytes=2**23) for budget in (None, 0))
    assert tiles(least) == tiles(own) != []


def test_the_users_checkpoints_stay():
    loss = unrolled(jax.checkpoint(block))
    assert flops(report(0.9, loss, weights(8), X)) > flops(report(None, loss, weights(8), X))


@pytest.mark.filterwarnings("error")
def test_a_call_without_a_gradient_is_left_alone():
    args = classifier_weights(2048), X
    names = lambda budget: [e.primitive.name for e in equations(within(budget, classifier), *args)]
    assert names(0.01) == ["custom_jvp_call", *names(None)]


def test_a_budget_that_cannot_be_met_gets_the_least_and_says_so():
    args = weights(4), X
    with pytest.warns(UserWarning, match=r"0.01 cannot be met.* 0\.\d\d of .*/dot_general") as seen:
        jax.eval_shape(jax.grad(within(0.01, unrolled(block))), *args)
    assert [warning.filename for warning in seen] == [__file__]
    whole, unmet, least = (activations(report(b, unrolled(block), *args)) for b in (None, 0.01, 0))
    assert unmet == least
    stated = float(str(seen[0].message).split("can: ")[1].split()[0])
    assert stated == pytest.approx(least / whole, abs=0.08)


@pytest.mark.filterwarnings("error")
def test_the_least_is_no_cause_for_a_warning():
    jax.eval_shape(jax.grad(within(0, scanned(block))), PARAMS, X)


def test_the_warning_names_what_cannot_run_twice():
    noisy = jax.jit(lambda x, w: block(x + lax.rng_uniform(0.0, 1.0, x.shape), w))
    with pytest.warns(UserWarning, match="rng_uniform is never recomputed"):
        jax.eval_shape(jax.grad(within(0.01, unrolled(noisy))), weights(2), X)


def test_a_gradient_inside_the_decorator_is_named():
    with pytest.warns(UserWarning, match=r"jax.grad\(autocast\(f\)\)"):
        jax.eval_shape(within(0.5, jax.grad(scanned(block))), PARAMS, X)


def test_a_deeper_model_has_no_more_steps_traced_to_plan_it(monkeypatch):
    measured, of_gradient = [], profiles.of_gradient

    def counted(plan, roles):
        measured.extend(plan.steps)
        return of_gradient(plan, roles)

    monkeypatch.setattr(profiles, "of_gradient", counted)

    def count(layers):
        measured.clear()
        loss = within(0.7, unrolled(block), tile_bytes=2**30)
        jax.eval_shape(jax.grad(loss), weights(layers), X)
        return len(measured)

    assert 0 < count(10) == count(30)


def test_alike_layers_take_only_schedules_that_no_mix_of_others_beats():
    kept, mild, poor, whole = (Schedule(n, 9, t) for n, t in [(8, 1), (4, 1.1), (3, 1.9), (1, 2)])
    nested, beaten = Schedule(2, 5, 3), Schedule(5, 9, 1.2)
    assert corners([kept, mild, poor, whole, nested, beaten]) == [kept, mild, whole, nested]


@pytest.mark.parametrize("seed", range(5))
def test_pruning_keeps_the_cheapest_choice_for_every_peak(seed):
    rng = np.random.default_rng(seed)

    def schedule():
        saved, more, seconds = rng.integers(1, 10_000, 3).tolist()
        return Schedule(saved, saved + more, seconds)

    heads, tails = ([schedule() for _ in range(20)] for _ in range(2))
    rest = frontier([(tail, END) for tail in tails], only_peak=False)
    best = list(frontier([(head, rest) for head in heads], only_peak=True).schedules())
    every = list(itertools.starmap(Schedule.then, itertools.product(heads, tails)))
    assert len(best) < 40 and min(c.peak for c in best) == min(c.peak for c in every)
    assert all(
        any(b.peak <= 1.011 * c.peak and b.seconds <= c.seconds for b in best) for c in every
    )
