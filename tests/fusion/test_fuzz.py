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


def test_a_second_derivative_of_one_head_runs_on_the_oldest_cpu_compiler():
    make_program, context = routes.ROUTES["kernel"]
    with context():
        assert checking.check(make_program, 5802)["kernel"]
