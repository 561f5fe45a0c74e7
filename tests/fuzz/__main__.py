import argparse
import itertools
import sys
import traceback

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)

from fuzz import checking, routes  # noqa: E402

parser = argparse.ArgumentParser(description="Checks random programs against float32.")
parser.add_argument("route", choices=routes.ROUTES)
parser.add_argument("--count", type=int, default=100, help="of programs that take the route")
parser.add_argument("--seed", type=int, default=0, help="of the first program")
parser.add_argument("--half", action="store_true", help="write the programs in half")
options = parser.parse_args()
make_program, context = routes.ROUTES[options.route]

taken = failed = 0
with context():
    for drawn, seed in enumerate(itertools.count(options.seed), 1):
        try:
            taken += options.route in checking.check(make_program, seed, options.half)
        except Exception:
            failed += 1
            traceback.print_exc(limit=-3, file=sys.stdout)
        if drawn % 25 == 0 or taken + failed >= options.count:
            print(f"{drawn} programs: {taken} took the route, {failed} failed", flush=True)
        if taken + failed >= options.count:
            sys.exit(bool(failed))
        if drawn % 700 == 0:  # Compiled programs would use up the process's memory maps.
            jax.clear_caches()
