"""What a job's features must agree on."""

from collections import Counter
from collections.abc import Collection, Sequence

from rec.errors import RecError
from rec.features.spec import FeatureSpec


def check_specs(specs: Sequence[FeatureSpec], label_fields: Sequence[str], inputs: Collection[str]) -> None:
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            remedy = "Rename one. Its `expression` can still name the same column."
            raise RecError(f"{count} features are named {name!r}", where="features", remedy=remedy)
    remedy = "Remove the feature: a model that is shown its label learns nothing."
    for label in label_fields:
        if any(spec.name == label for spec in specs):
            raise RecError(f"{label!r} is both a feature and a label", where="features", remedy=remedy)
        if label in inputs:
            raise RecError(f"a feature reads the label {label!r}", where="features", remedy=remedy)
    _check_shared_tables(specs)


def _check_shared_tables(specs: Sequence[FeatureSpec]) -> None:
    first_claims: dict[tuple[str, str], tuple[str, str]] = {}
    for spec in specs:
        if not (table := spec.embedding):
            continue
        claims = {
            "shape": f"{table.rows} rows and embedding_dim {table.dim or 'unset'}",
            "zch": f"zch {table.zch}" if table.zch else "no zch",
        }
        if table.pretrained:
            claims["pretrained"] = f"pretrained {table.pretrained}"
        for aspect, claim in claims.items():
            first, first_claim = first_claims.setdefault((table.table, aspect), (spec.name, claim))
            if claim != first_claim:
                raise RecError(
                    f"{first!r} has {first_claim}, but {spec.name!r} has {claim}",
                    where=f"shared table {table.table!r}",
                    remedy="Give both the same bucketizer and embedding_dim, or tables of their own.",
                )
