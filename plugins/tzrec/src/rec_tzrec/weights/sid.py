"""The weights of the models of semantic ids."""

from functools import partial

import torch

from rec_models.semantic.kmeans_task import PART, save_codebooks
from rec_tzrec.weights.map import WeightMap


def _vae(weights: WeightMap) -> None:
    for name in ("encoder", "decoder"):
        weights.mlp(f"{name}.0", f"_{name}.0")
        weights.module(f"{name}.1", f"_{name}.1")
    for level in range(len(weights.ours.codebooks)):
        weights.copy(f"codebooks.{level}", f"_quantizer.layers.{level}.embedding.weight")
    weights.copy("is_seeded", "_quantizer.initted")
    if weights.job.model.contrastive:
        scales = [f"_loss_modules.contrastive_loss.logit_scale_{name}" for name in ("self", "ori", "cl")]
        weights.copy("log_scales", scales, lambda *each: torch.stack(each))


def _kmeans(weights: WeightMap) -> None:
    codebooks, misfit = [], weights.plan.saved.misfit
    for level, size in enumerate(weights.job.model.codebook):
        layer, needed = f"_quantizer.layers.{level}", [size, weights.task.width]
        codebooks.append(weights.read(f"{layer}.centroids").float())
        if (shape := list(codebooks[-1].shape)) != needed:
            raise misfit([f"model.{layer}.centroids has shape {shape}, but the config gives {needed}"])
        if not weights.read(f"{layer}._is_initialized"):
            raise misfit([f"model.{layer} is not fitted yet, as only the last checkpoint of a run is"])
    weights.drop("_dummy_param")
    weights.part(PART, partial(save_codebooks, codebooks))


MAPS = {"sid_rqvae": _vae, "sid_rqkmeans": _kmeans}
