from .dataset import CsvDataset as CsvDataset
from .reader import CsvReader as CsvReader
from .writer import CsvWriter as CsvWriter
