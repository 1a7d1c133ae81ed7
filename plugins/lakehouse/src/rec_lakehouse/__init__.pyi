from .delta import DeltaReader as DeltaReader
from .iceberg import IcebergReader as IcebergReader
