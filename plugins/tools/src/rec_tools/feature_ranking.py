"""`rec rank-features`. Every command imports this, so it loads nothing heavy."""

import json
from typing import Annotated

import typer

import rec


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("rank-features")(rank_features)


def rank_features(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="An export's folder or URI.")],
    top: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="K", help="Instead, print feature_groups that keep each group's best K features."
        ),
    ] = None,
    trust_plugins: Annotated[
        bool, typer.Option("--trust-plugins", help="Allow the Python files in the export to run.")
    ] = False,
) -> None:
    """Print the drop rates that variational dropout has learned, with the most needed features first."""
    model = rec.load_model(export, trust_plugins=trust_plugins)
    network = getattr(model, "network", None)
    if network is None or not network.head.model.group_dropouts:
        raise rec.RecError(
            "this model has learned no drop rates",
            where=rec.without_credentials(export),
            remedy="Train it with model.variational_dropout: {}.",
        )
    rates = {each.group: each.rates() for each in network.head.model.group_dropouts.values()}
    if top is None:
        typer.echo(json.dumps(rates, indent=2, ensure_ascii=False))
        return
    groups, layout = dict(model.job.feature_groups), network.head.layout
    for group, ranked in rates.items():
        # An encoded history is not listed in its group, and so it stays.
        best = [name for name in ranked if name in layout.specs][:top]
        groups[group] = [name for name in layout.groups[group] if name in best]
    typer.echo("feature_groups:")
    for group, names in groups.items():
        typer.echo(f"  {json.dumps(group, ensure_ascii=False)}: {json.dumps(names, ensure_ascii=False)}")
