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
        taken = [checking.check(make_program, seed).get(route) for seed in range(first, first + 6)]
    assert any(taken)
