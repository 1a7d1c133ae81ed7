"""Batches from MaxCompute tables."""

from rec import BaseDataset
from rec_odps.storage import OdpsReader
from rec_odps.tunnel import OdpsReaderV1


class OdpsDataset(BaseDataset):
    reader_cls = OdpsReader


class OdpsDatasetV1(BaseDataset):
    reader_cls = OdpsReaderV1
