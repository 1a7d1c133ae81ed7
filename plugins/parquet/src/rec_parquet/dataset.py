"""Batches from Parquet files."""

from rec import BaseDataset
from rec_parquet.reader import ParquetReader


class ParquetDataset(BaseDataset):
    reader_cls = ParquetReader
