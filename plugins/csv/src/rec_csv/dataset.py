"""Batches from CSV files."""

from rec import BaseDataset
from rec_csv.reader import CsvReader


class CsvDataset(BaseDataset):
    reader_cls = CsvReader
