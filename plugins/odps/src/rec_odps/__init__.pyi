from .dataset import OdpsDataset as OdpsDataset
from .dataset import OdpsDatasetV1 as OdpsDatasetV1
from .storage import OdpsReader as OdpsReader
from .tunnel import OdpsReaderV1 as OdpsReaderV1
from .writer import OdpsWriter as OdpsWriter
