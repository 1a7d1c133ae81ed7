"""Write Census-Income (KDD) as train.parquet and a random fifth, valid.parquet: prepare.py SRC DST.

SRC is a file such as census-income.test.gz, or a folder of them.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

COLUMNS = """
    age worker_class industry_code occupation_code education hourly_wage enrolled marital_status industry
    occupation race hispanic_origin sex union_member unemployment_reason employment capital_gains
    capital_losses dividends tax_status previous_region previous_state household_detail household_role
    survey_weight moved_metro moved_region moved_within_region same_house previously_sunbelt employer_size
    parents_present father_country mother_country birth_country citizenship self_employed veteran_survey
    veteran_benefits weeks_worked year income_class
""".split()  # noqa: SIM905


def read(path: Path) -> pa.Table:
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=COLUMNS),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(COLUMNS, pa.string())),
    )
    return pa.table({name: pc.utf8_trim_whitespace(table[name]) for name in COLUMNS})


def main(source: Path, target: Path) -> None:
    # A file may be there both packed and unpacked, and its rows must not come twice.
    found = [min(source.glob(f"census-income.{part}*"), default=None) for part in ("data", "test")]
    files = [path for path in found if path] if source.is_dir() else [source]
    if not files:
        sys.exit(f"{source} holds no census-income.data or census-income.test")
    table = pa.concat_tables(map(read, files))
    # The columns that the labels come from are dropped, so that no job can use them by mistake.
    labelled = (
        table.drop_columns(["income_class", "marital_status"])
        .append_column("income", pc.equal(table["income_class"], "50000+."))
        .append_column("marital", pc.equal(table["marital_status"], "Never married"))
    )
    held_out = np.random.default_rng(0).permutation(len(table)) < len(table) // 5
    target.mkdir(parents=True, exist_ok=True)
    pq.write_table(labelled.filter(~held_out), target / "train.parquet")
    pq.write_table(labelled.filter(held_out), target / "valid.parquet")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
