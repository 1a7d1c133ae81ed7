"""rec's speed against its last release and its floors, which take turns in one run.

The tables go to stdout as Markdown, and whether each target is met goes to stderr.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from bench import Bench
from comparisons import EACH_ROUND, ONCE
from report import Results, hardware

PARTS = [part.__name__ for part in (*EACH_ROUND, *ONCE)]
LEAST_ROWS = 50_000


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts to measure")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], help="the parts to leave out")
    parser.add_argument("--rounds", type=int, default=3, help="how often each time is taken")
    parser.add_argument("--rows", type=int, default=2_000_000, help="training rows in each workload")
    parser.add_argument("--workloads", type=Path, metavar="DIR", help="keep the generated files here")
    parser.add_argument("--beauty", type=Path, metavar="FILE", help="Beauty.txt, for the part `beauty`")
    options = parser.parse_args()
    if options.rounds < 1 or options.rows < LEAST_ROWS:
        parser.error(f"it takes at least 1 round and {LEAST_ROWS} rows")
    options.only = options.only or [part for part in PARTS if part != "beauty" or options.beauty]
    if "beauty" in options.only and not (options.beauty and options.beauty.is_file()):
        parser.error("the part `beauty` needs --beauty with the path of Beauty.txt")
    return options


def main() -> None:
    options, results = parse_options(), Results()
    with tempfile.TemporaryDirectory(prefix="rec-bench-") as scratch:
        bench = Bench(Path(scratch), options.rows, options.workloads, options.beauty)
        try:
            for part in (*EACH_ROUND * options.rounds, *ONCE):
                if part.__name__ in options.only and part.__name__ not in options.skip:
                    print(f"{time.strftime('%X')} measuring {part.__name__}", file=sys.stderr)
                    part(bench, results)
        finally:  # What was measured before a failure took minutes.
            print(
                f"{hardware()}. Workloads of {bench.rows:,} rows.", *results.tables(), sep="\n\n", flush=True
            )
            print("", *results.verdicts(), sep="\n", file=sys.stderr)


main()
