"""The catalogue that a warm start takes over from the earlier run."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import yaml

from rec import RecError, Source
from rec.task import ItemIndex, WarmSource, accessing, locate, validate
from rec_models.retrieval.catalogue import ITEMS, load_catalogue, load_items
from rec_models.retrieval.config import RetrievalConfig

if TYPE_CHECKING:
    from rec_models.retrieval.towers import RetrievalTask

logger = logging.getLogger(__name__)

_JOB = "job.yaml"
_OF_THE_CATALOGUE = ("item_id_field", "seen_field", "item_id_delim", "items", "attr_fields", "attr_delimiter")


def earlier_items(task: "RetrievalTask", source: WarmSource) -> pa.Table | None:
    """The items of the run that a warm start begins from, if the new catalogue should start with them."""
    if task.config.items or not source.job.get("retrieval"):
        return None
    columns = list(dict.fromkeys([task.config.item_id_field, *task.towers.item_columns]))
    items = _saved_items(source.uri)
    if items is None and not source.checkpoint:  # The export is of weights that came without items.
        return None
    if items is None or not {*columns[1:]} <= {*items.column_names}:
        items = _recovered(task, source.uri, columns, items)
    if items is None:
        items = _vocabulary_of_items(source)
    if items.column_names[0] != columns[0]:
        # Under another name, the ids may be of other things, such as shops in place of products.
        logged = task.read_catalogue()
        is_earlier = ItemIndex(items.column(0)).find(logged.rows.column(0)) >= 0
        if np.average(is_earlier, weights=logged.counts) < 0.5:
            return None
    return items


def _saved_items(uri: str) -> pa.Table | None:
    """A checkpoint that saved no items leaves those of its run's export."""
    fs, path = locate(uri)
    with accessing(uri):
        for file in (f"{path}/{ITEMS}", f"{path.rsplit('/', 2)[0]}/export/{ITEMS}"):
            if fs.exists(file):
                return load_items(fs.cat_file(file))
    return None


def _recovered(
    task: "RetrievalTask", uri: str, columns: list[str], saved: pa.Table | None
) -> pa.Table | None:
    """The items with the columns that were not saved, if the earlier run's job and data are still there."""
    folder = Path(locate(uri)[1])
    model_dir = folder.parent if (folder / _JOB).exists() else folder.parent.parent
    if "://" in uri or not (model_dir / _JOB).exists():
        return saved
    try:
        earlier = yaml.safe_load((model_dir / _JOB).read_bytes())
        options = {key: earlier["retrieval"][key] for key in _OF_THE_CATALOGUE}
        config = validate(RetrievalConfig, options, task.job.registry)
        source = config.items or validate(Source, earlier["data"]["train"], task.job.registry)
        if any("://" in each for each in source.uri):
            return saved
        found = load_catalogue(config, columns[1:], source, task.towers.number_columns)
    except (RecError, KeyError, TypeError, yaml.YAMLError) as error:
        logger.info("The earlier run's items cannot be read from its data again: %s", error)
        return saved
    if saved is None:
        return found.rows
    item_index = found.index.find(saved.column(0))
    if lost := np.count_nonzero(item_index < 0):
        logger.warning(
            "%s of the earlier run's items are no longer in its data. Those that data.train lacks too "
            "are kept with missing values. To give the values, set retrieval.items.",
            f"{lost:,}",
        )
    rows = found.take(item_index)
    for name in (name for name in columns[1:] if name not in saved.column_names):
        saved = saved.append_column(name, rows[name])
    return saved


def _vocabulary_of_items(source: WarmSource) -> pa.Table:
    """The ids that the earlier model has vectors for, which is all that a checkpoint alone may tell."""
    field = source.job["retrieval"]["item_id_field"]
    for name, feature in source.job["features"].items():
        if feature["type"] == "id" and (feature.get("expression") or name).rpartition(":")[2] == field:
            learned = (source.fitted or {}).get(name)
            if learned and learned.words is not None and len(learned.words):
                return pa.table({field: learned.words.view(pa.large_string())})
    raise RecError(
        "this checkpoint holds no catalogue, and its run has no export and no data to make one from",
        where="train.warm_start",
        remedy="Start from that run's export, or list the items in retrieval.items.",
    )
