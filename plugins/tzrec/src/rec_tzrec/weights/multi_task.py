"""The weights of models with several tasks, and of Rocket Launching's two networks."""

from rec_tzrec.weights.map import WeightMap
from rec_tzrec.weights.ranking import mask_blocks


def _tower(weights: WeightMap) -> None:
    weights.mlp("0", "tower_mlp")
    weights.module("1", "linear")


def _towers(weights: WeightMap) -> None:
    for index in range(len(weights.ours.towers)):
        _tower(weights.under(f"towers.{index}", f"_task_tower.{index}"))


def _experts(weights: WeightMap) -> None:
    for index in range(len(weights.ours)):
        weights.mlp(str(index), str(index))


def _mixture(weights: WeightMap) -> None:
    _experts(weights.under("experts", "expert_mlps"))
    for index in range(len(weights.ours.gates)):
        weights.mlp(f"gates.{index}.scores.0", f"gate_mlps.{index}")
        weights.module(f"gates.{index}.scores.1", f"gate_finals.{index}")


def _mmoe(weights: WeightMap) -> None:
    _mixture(weights.under("mixture", "mmoe"))
    _towers(weights)


def _ple(weights: WeightMap) -> None:
    for depth in range(len(weights.ours.levels)):
        level = weights.under(f"levels.{depth}", f"_extraction_nets.{depth}")
        _experts(level.under("shared_experts", "_shared_layers"))
        level.module("shared_gate.scores.1", "_shared_gate")
        for task in range(len(level.ours.task_experts)):
            _experts(level.under(f"task_experts.{task}", f"_task_layers.{task}"))
            level.module(f"task_gates.{task}.scores.1", f"_task_gates.{task}")
    _towers(weights)


def _dbmtl(weights: WeightMap) -> None:
    if weights.ours.mask is not None:
        mask_blocks(weights.under("mask", "mask_net"))
    weights.mlp("bottom", "bottom_mlp")
    if weights.ours.mixture is not None:
        _mixture(weights.under("mixture", "mmoe"))
    for index, name in enumerate(weights.ours.names):
        weights.mlp(f"branches.{index}.tower", f"task_mlps.{name}")
        weights.mlp(f"branches.{index}.relation", f"relation_mlps.{name}")
    weights.module("outputs", "task_outputs")


def _pepnet(weights: WeightMap) -> None:
    """TorchEasyRec keeps the layers of all tasks in one list, and likewise their towers."""
    weights.module("epnet.layers", "epnet.gate_nu.dense_layers")
    for task, branch in enumerate(weights.ours.branches):
        gated = weights.under(f"branches.{task}", "ppnet")
        for depth in range(len(branch.layers)):
            place = task * len(branch.layers) + depth
            gated.module(f"layers.{depth}.0", f"linears.{place}")
            gated.step(f"layers.{depth}.2", f"activations.{place}")
            gated.module(f"gates.{depth}.layers", f"gate_nus.{place}.dense_layers")
        for domain in range(len(branch.towers)):
            place = task * len(branch.towers) + domain
            _tower(weights.under(f"branches.{task}.towers.{domain}", f"_task_tower.{place}"))


def _rocket_launching(weights: WeightMap) -> None:
    weights.mlp("shared", "share_mlp")
    for network in ("light", "booster"):
        weights.mlp(network, f"{network}_mlp")
        weights.module(f"{network}_output", f"{network}_linear")


MAPS = {
    "mmoe": _mmoe,
    "ple": _ple,
    "dbmtl": _dbmtl,
    "pepnet": _pepnet,
    "rocket_launching": _rocket_launching,
}
