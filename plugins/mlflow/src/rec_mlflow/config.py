"""The `mlflow:` block of a job."""

from typing import Annotated, ClassVar

from pydantic import Field, field_validator

import rec
from rec_mlflow.names import MAX_VALUE_LENGTH, is_valid_name


class MlflowConfig(rec.JobBlock):
    """Records the run in MLflow. You may change these keys before you resume a run."""

    shapes_result: ClassVar[bool] = False

    uri: rec.Location
    """Where MLflow keeps its runs: a server's URL, a database's URI, or the path of a SQLite file that ends
    in `.db`."""
    experiment: str = Field("rec", min_length=1, max_length=256)
    """The name of the experiment, which is created if it does not exist."""
    run_name: str | None = Field(None, min_length=1, max_length=250)
    """The name of the MLflow run. By default, the name of `model_dir`."""
    tags: dict[str, Annotated[str, Field(max_length=MAX_VALUE_LENGTH)]] = {}
    """Tags for the run."""
    export: bool = True
    """Whether the export is uploaded."""
    timeout_seconds: float = Field(15, gt=0, le=3600)
    """How long to wait for MLflow to answer before treating it as down."""

    @field_validator("uri")
    @classmethod
    def _check_uri(cls, uri: str) -> str:
        if uri.startswith("file:") or not ("://" in uri or uri.endswith(".db")):
            raise rec.RecError(
                "this names neither a server nor a database",
                remedy="Give a URL such as https://HOST or databricks://PROFILE, or a file like mlflow.db.",
            )
        return uri

    @field_validator("tags")
    @classmethod
    def _check_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for name in tags:
            if not is_valid_name(name) or name.startswith("rec."):
                raise rec.RecError(
                    f"{name!r} cannot be the name of a tag",
                    remedy="Use letters, digits, spaces and _ - . /, and do not begin with `rec.`.",
                )
        return tags

    @property
    def tracking_uri(self) -> str:
        """`uri` as MLflow takes it."""
        return self.uri if "://" in self.uri else f"sqlite:///{self.uri}"
