from .dataset import ParquetDataset as ParquetDataset
from .reader import ParquetReader as ParquetReader
from .writer import ParquetWriter as ParquetWriter
