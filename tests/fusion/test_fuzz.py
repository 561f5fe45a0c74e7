"""A few of the fuzzers' programs."""

import pytest
from fuzz import checking, routes


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 12, 18))]
)
@pytest.mark.parametrize("route", routes.ROUTES)
def test_random_programs_keep_their_meaning(route, first):
    make_program, context = routes.ROUTES[route]
    with context():
        taken = [route in checking.check(make_program, seed) for seed in range(first, first + 6)]
    assert any(taken)


ONCE_FAILED = {
    "a second derivative of one head, on the oldest CPU compiler": 5802,
    "a bias summed with a mask, in rows that see no key": 6824,
}


@pytest.mark.parametrize("name", ONCE_FAILED)
def test_a_program_that_once_failed(name):
    make_program, context = routes.ROUTES["kernel"]
    with context():
        assert "kernel" in checking.check(make_program, ONCE_FAILED[name])
