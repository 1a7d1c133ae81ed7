"""torch-rechub's DIN with the sizes of jobs/histories.yaml, in its own environment: rechub.py ENCODED_FILE.

It trains on padded ids that are already in memory, with its own trainer, loader and dense Adam.
"""

import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DIN
from torch_rechub.trainers import CTRTrainer
from torch_rechub.utils.data import DataGenerator

BATCH_SIZE, DIM = 2048, 16
WARM_UP_STEPS, STEPS = 2, 12


def padded(cells: pa.Array, separator: str, length: int) -> np.ndarray:
    lists = pc.split_pattern(cells, separator)
    ids = np.zeros((len(lists), length), np.int64)
    is_present = np.arange(length) < lists.value_lengths().to_numpy()[:, None]
    ids[is_present] = lists.flatten().cast(pa.int64()).to_numpy()
    return ids


def model() -> DIN:
    targets = [SparseFeature("item_id", 100_000, DIM), SparseFeature("category", 2000, DIM)]
    histories = [
        SequenceFeature(name, target.vocab_size, DIM, pooling="concat", shared_with=target.name)
        for name, target in zip(("item_history", "category_history"), targets, strict=True)
    ]
    # Its DIN takes no dense feature, so it goes without the price.
    others = [SparseFeature("user_id", 200_000, DIM), SequenceFeature("tags", 5000, DIM, pooling="sum")]
    return DIN(others, histories, targets, {"dims": [256, 128, 64]}, {"dims": [64, 32]})


def rows_per_second(trainer: CTRTrainer, rows: pa.RecordBatch) -> float:
    columns = {name: rows[name].to_numpy() for name in ("user_id", "item_id", "category")}
    columns |= {name: padded(rows[name], ";", 50) for name in ("item_history", "category_history")}
    columns["tags"] = padded(rows["tags"], "\x03", 5)
    labels = rows["label"].to_numpy()
    loader, _, _ = DataGenerator(columns, labels).generate_dataloader(batch_size=BATCH_SIZE)
    start = time.perf_counter()
    trainer.train_one_epoch(loader)
    return len(rows) / (time.perf_counter() - start)


def main(file: str) -> None:
    rows = next(pq.ParquetFile(file).iter_batches(STEPS * BATCH_SIZE))
    trainer = CTRTrainer(model())
    rows_per_second(trainer, rows[: WARM_UP_STEPS * BATCH_SIZE])
    print(f"\n{rows_per_second(trainer, rows):.0f} rows/s")


if __name__ == "__main__":
    main(sys.argv[1])
