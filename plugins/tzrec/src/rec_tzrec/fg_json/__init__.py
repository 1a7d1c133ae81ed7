"""Features to and from `fg.json`, the configuration of Alibaba's feature generation (FG)."""

from rec_tzrec.fg_json.reading import features_from

__all__ = ["features_from"]
