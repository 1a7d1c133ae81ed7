"""Batches from Kafka topics."""

from rec import BaseDataset
from rec_kafka.reader import KafkaReader


class KafkaDataset(BaseDataset):
    reader_cls = KafkaReader
