import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

SPEED = Path(__file__).parents[3] / "benchmarks" / "speed"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark pins itself to a core")
def test_the_speed_benchmark_sets_each_ratio_beside_its_target(tmp_path):
    options = ["--only", "reading", "--rounds", "1", "--rows", "4000", "--workloads", tmp_path]
    done = subprocess.run([sys.executable, SPEED, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert pq.read_table(tmp_path / "clicks/raw/train").num_rows == 4000
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| files to batches")]
    assert len(rows) == 5
    for _, ours, floor, ratio, _, target, met, _ in rows:
        ours, floor = (float(rate.split()[0].replace(",", "")) for rate in (ours, floor))
        assert float(ratio) == pytest.approx(ours / floor, abs=0.01)
        assert (target, met) == ("≥ 0.55", "yes" if ours / floor >= 0.55 else "**no**")
