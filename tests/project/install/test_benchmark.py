import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

SPEED = Path(__file__).parents[3] / "benchmarks" / "speed"


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark pins itself to a core")
def test_the_speed_benchmark_sets_each_rate_against_its_floor(tmp_path):
    options = ["--only", "reading", "--rounds", "1", "--rows", "50000", "--workloads", tmp_path]
    done = subprocess.run([sys.executable, SPEED, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert pq.read_table(tmp_path / "clicks/raw/train").num_rows == 50000
    lines = [line for line in done.stdout.splitlines() if line.startswith("| Files to batches")]
    assert len(lines) == 6
    for _, *cells in (line.strip("| ").split(" | ") for line in lines):
        ours, floor, ratio = (float(cell.split()[-1].replace(",", "")) for cell in cells)
        assert ratio == pytest.approx(ours / floor, abs=0.01)
