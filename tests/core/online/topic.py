"""A plugin: an endless source whose partitions are folders, and whose messages are numbered files in them."""

import json
import time
from pathlib import Path

import pyarrow.parquet as pq
from counting import numbered_rows

import rec


class TopicReader(rec.BaseReader):
    keeps_plan = True

    class Config(rec.ReaderConfig):
        bounded: bool = False
        from_end: bool = False

        @property
        def is_endless(self):
            return not self.bounded

        def up_to_now(self):
            return self.model_copy(update={"bounded": True})

    @property
    def folder(self):
        return Path(self.config.uri[0])

    def read_schema(self):
        return numbered_rows(1, 1).schema

    def plan_splits(self, parts):
        return [self._split(path, self.config.from_end) for path in sorted(self.folder.glob("p*"))]

    def later_splits(self, splits):
        known = {split.origin for split in splits}
        return [self._split(path, False) for path in sorted(self.folder.glob("p*")) if path.name not in known]

    def _split(self, path, from_end):
        end = len(list(path.glob("*.parquet")))
        start = end if from_end else committed(self.folder).get(path.name, 0)
        return rec.Split(path.name, {"start": start, "end": end}, 1, endless=self.config.is_endless)

    def check_plan(self, splits, parts):
        pass

    def read_split(self, split, cursor):
        offset = split.extent["start"] if cursor is None else cursor
        while split.endless or offset < split.extent["end"]:
            if (message := self.folder / split.origin / f"{offset}.parquet").exists():
                offset += 1
                yield rec.Chunk(pq.read_table(message), offset)
            else:
                time.sleep(0.01)
                yield None

    def on_checkpoint(self, cursors):
        offsets = {split.origin: split.extent["start"] if at is None else at for split, at in cursors}
        (self.folder / "committed").write_text(json.dumps(offsets))


def committed(folder):
    return json.loads((folder / "committed").read_text()) if (folder / "committed").exists() else {}


def send(folder, partition, first, last):
    path = folder / f"p{partition}"
    path.mkdir(parents=True, exist_ok=True)
    pq.write_table(numbered_rows(first, last), path / "new")
    (path / "new").rename(path / f"{len(list(path.glob('*.parquet')))}.parquet")


@rec.hookimpl
def rec_components():
    return {"rec.readers": {"topic": TopicReader}}
