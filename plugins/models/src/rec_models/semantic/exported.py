"""An export that gives semantic ids."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rec import Batch, DataParser, Export, ExportedModel, FeatureTask, Query, RecError
from rec.task import Int64s, Results, to_arrow
from rec_models.semantic.codebooks import Coder

_CODES = pa.list_(pa.int64())
_DISTANCES_AT_A_TIME = 2**24


class CodeExport(ExportedModel):
    """`predict` gives each row's codes, and `decode` the vectors that codes stand for."""

    def __init__(
        self,
        task: FeatureTask,
        export: Export,
        parser: DataParser,
        coder: Coder,
        vectors: Callable[[Batch], Tensor],
    ) -> None:
        super().__init__(task.job, export, task.fitted)
        self.coder, self.vectors = coder, vectors
        self.sizes: list[int] = task.job.model.codebook
        fields = {"codes": _CODES, "offset_codes": _CODES}
        if task.job.model.candidates:
            fields |= {"candidate_codes": _CODES, "candidate_scores": pa.list_(pa.float32())}
        self.schema = pa.schema(fields)
        most_rows = max(1, _DISTANCES_AT_A_TIME // max(self.sizes))
        self._scoring = Query(parser, self.schema, self._answer, most_rows=most_rows)

    def scoring(self) -> Query:
        return self._scoring

    def measuring(self, metrics: Sequence[Any] | None = None) -> NoReturn:
        raise RecError(
            f"{self.job.model.type} gives codes, which no label judges",
            remedy="Measure them with rec resolve-codes, or with rec eval on the job.",
        )

    def decode(self, codes: ArrayLike) -> NDArray[np.float32]:
        """[rows, width]: the reconstruction of each of these ids, [rows, levels]."""
        ids = np.asarray(codes)
        has_shape = ids.dtype.kind in "iu" and ids.shape[1:] == (len(self.sizes),)
        if not (has_shape and ((ids >= 0) & (ids < self.sizes)).all()):
            raise RecError(f"each id must be a list of whole numbers from 0, and below {self.sizes}")
        device = self.coder.codebooks[0].device
        return self.coder.decode(torch.tensor(ids, dtype=torch.int64, device=device)).cpu().numpy()

    def code_columns(self, codes: Int64s) -> dict[str, pa.Array]:
        """The codes, and the same with each level's numbers following those of the level before."""
        offsets = np.cumsum([0, *self.sizes[:-1]])
        return {"codes": to_arrow(codes), "offset_codes": to_arrow(codes + offsets)}

    def _answer(self, batch: Batch, columns: Any) -> Results:
        count = self.job.model.candidates
        coded = self.coder.encode(self.vectors(batch), count)
        codes, candidates, distances = (each.cpu().numpy() for each in coded)
        results = self.code_columns(codes)
        if count:
            whole = np.repeat(codes[:, None], count, axis=1)
            whole[:, :, -1] = candidates
            results["candidate_codes"] = to_arrow(whole.reshape(len(codes), -1))
            results["candidate_scores"] = to_arrow(distances)
        return None, pa.record_batch(list(results.values()), self.schema)

    def _no_catalogue(self) -> RecError:
        return RecError(f"{self.job.model.type} only gives codes", remedy="Write them with predict.")
