"""rec's speed against its floors and torch-rechub, interleaved in one run, as Markdown on stdout."""

import argparse
import sys
import tempfile
from pathlib import Path

import report
from bench import Bench
from comparisons import EACH_ROUND, ONCE

PARTS = [part.__name__ for part in (*EACH_ROUND, *ONCE)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to measure")
    parser.add_argument("--rounds", type=int, default=3, help="how often each time is taken")
    parser.add_argument("--rows", type=int, default=2_000_000, help="training rows in each workload")
    parser.add_argument("--workloads", type=Path, metavar="DIR", help="keep the generated files here")
    parser.add_argument("--movielens", type=Path, metavar="DIR", help="holds train.csv and valid.csv")
    options = parser.parse_args()
    if options.rounds < 1 or options.rows < 1000:
        parser.error("it takes at least 1 round and 1000 rows")

    with tempfile.TemporaryDirectory(prefix="rec-bench-") as scratch:
        bench = Bench(Path(scratch), options.rows, options.workloads, options.movielens)
        results = report.Results()
        try:
            for part in (*EACH_ROUND * options.rounds, *ONCE):
                if part.__name__ in options.only:
                    print(f"measuring {part.__name__}", file=sys.stderr)
                    part(bench, results)
        finally:  # What was measured before a failure took minutes.
            print(report.markdown(results, bench.rows))


main()
