"""A few of the fuzzers' programs."""

import pytest
from fuzz import checking, routes

from jmp_rewrite._fuse import blocks, scores
from jmp_rewrite._kernels import rows

# These seeds draw near misses. Every other one must be rewritten.
NOT_TAKEN = {"kernel": {0, 7, 13, 15, 18, 19, 23}, "blocks": set(), "tiles": {5, 15}}
NOT_TAKEN_IN_HALF = {"kernel": {1, 2}, "blocks": set(), "tiles": set()}


def not_taken(route, seeds, half_code=False):
    make_program, context = routes.ROUTES[route]
    with context():
        return {
            seed for seed in seeds if route not in checking.check(make_program, seed, half_code)
        }


@pytest.mark.parametrize(
    "seeds",
    [
        range(2),
        pytest.param(range(2, 6), marks=pytest.mark.extended),
        *(pytest.param(range(n, n + 6), marks=pytest.mark.slow) for n in (6, 12, 18)),
    ],
    ids=str,
)
@pytest.mark.parametrize("route", routes.ROUTES)
def test_random_programs_are_rewritten_and_keep_their_meaning(route, seeds):
    assert not_taken(route, seeds) == NOT_TAKEN[route].intersection(seeds)


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 4), marks=pytest.mark.extended)], ids=str
)
@pytest.mark.parametrize("route", routes.ROUTES)
def test_random_half_code_is_rewritten_like_its_float32_twin(route, seeds):
    assert not_taken(route, seeds, half_code=True) == NOT_TAKEN_IN_HALF[route].intersection(seeds)


# Each with a function of the product, and what spoils its result.
FAULTS = {
    "kernel": (scores, "arrays", lambda arrays: [x[..., ::-1] for x in arrays]),
    "blocks": (blocks, "key_limits", lambda limits: (limits[0], limits[1] - 4)),
    "tiles": (rows, "_split", lambda tiles: tiles[::-1]),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("route", FAULTS)
def test_a_wrong_rewrite_is_noticed(monkeypatch, route):
    owner, name, spoil = FAULTS[route]
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: spoil(right(*args)))
    with pytest.raises(AssertionError, match=r"is off by|Arrays are not equal"):
        not_taken(route, range(1, 6))


ONCE_FAILED = {
    "a second derivative of one head, on the oldest CPU compiler": 5802,
    "a bias summed with a mask, in rows that see no key": 6824,
    "-inf is added by one mask and selected by another, and a row sees no key": 1200565,
}


@pytest.mark.parametrize("name", ONCE_FAILED)
def test_a_program_that_once_failed(name):
    assert not not_taken("kernel", [ONCE_FAILED[name]])


@pytest.mark.extended
def test_a_saturated_softmax_with_an_empty_row_is_within_the_bound():
    assert checking.check(routes.ROUTES["kernel"][0], 800088) == {"as written"}
