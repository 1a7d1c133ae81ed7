from .dataset import KafkaDataset as KafkaDataset
from .reader import KafkaReader as KafkaReader
from .writer import KafkaWriter as KafkaWriter
