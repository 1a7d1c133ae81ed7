"""Forward, backward and update, in the job's precision, and pipelined on a GPU."""

import hashlib
import logging
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardedModule

from rec.errors import RecError
from rec.job.schema import Job
from rec.runtime.world import World
from rec.train.learner import Learner
from rec.train.lockstep import Turn

logger = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    """Fused tables learn inside backward, so what must precede their update is done to their gradient."""

    def __init__(self, job: Job, learner: Learner, world: World) -> None:
        self._train, self._seed, self._learner, self._world = job.train, job.seed, learner, world
        self._scaler = learner.optimizers.scaler
        self._turn: Turn
        head = learner.network.head
        head.training_dtype = _DTYPES.get(job.train.mixed_precision or "")
        if (precision := job.train.mixed_precision) and learner.device.type == "cpu" and world.is_leader:
            _warn_if_emulated(precision)
        if self._scaler.is_enabled() or job.train.max_table_gradient:
            head.on_table_gradient = self._tame
        wanted = learner.device.type == "cuda" if job.train.pipeline is None else job.train.pipeline
        has_shards = any(isinstance(module, ShardedModule) for module in learner.network.modules())
        # A pipeline sends ids ahead, and a zero-collision table's rows may change hands meanwhile.
        self._is_pipelined = wanted and has_shards and not learner.network.id_maps.by_table
        self._pipeline: Any = None
        self._is_paused = False

    def learn(self, turns: Iterator[Turn]) -> Generator[tuple[Turn, Tensor], None, None]:
        """Learn from each turn, and yield it with its share of the loss."""
        if self._is_pipelined:
            yield from self._learn_pipelined(turns)
            return
        learner = self._learner
        for turn in turns:
            learner.network.id_maps.observe(
                turn.batch, self._world, partial(learner.reset_rows, step=turn.step)
            )
            on_device = turn.to(learner.device, non_blocking=True)
            on_device.batch = learner.network.id_maps.remap(on_device.batch)
            scaled, outcome = self._forward(on_device)
            scaled.backward()
            self.step()
            yield outcome

    def pause(self) -> None:
        """Let the tables serve other batches. `learn` takes them back by itself."""
        if self._pipeline and not self._is_paused:
            self._pipeline.detach()
            self._is_paused = True

    def step(self) -> None:
        """With `zero_grad`, what the pipeline asks of an optimizer."""
        self._learner.optimizers.step_tables(ends_step=not self._turn.turns_left)
        if not self._turn.turns_left:
            self._learner.optimizers.step_layers(self._train.max_gradient_norm)

    def zero_grad(self) -> None:
        """Each update clears its own gradients, and those of layers may still be accumulating."""

    def _learn_pipelined(self, turns: Iterator[Turn]) -> Iterator[tuple[Turn, Tensor]]:
        learner = self._learner
        self._pipeline = TrainPipelineSparseDist(
            learner.objective, self, learner.device, custom_model_fwd=self._forward
        )
        try:
            self._is_paused = False
            for outcome in iter(partial(self._pipeline.progress, turns), None):
                yield outcome
                if self._is_paused:
                    # Left to itself, it would send the waiting ids again, and forget each rank's batch size.
                    self._pipeline.attach(sparse_dist=False)
                    self._is_paused = False
        finally:
            self.pause()
            self._pipeline = None

    def _forward(self, turn: Turn) -> tuple[Tensor, tuple[Turn, Tensor]]:
        self._turn = turn
        self._reseed(turn)
        self._set_mode(turn)
        loss = self._learner.objective(turn)
        if not loss.requires_grad:
            raise RecError(
                "the loss has no gradient, so nothing can be learned",
                where="model",
                remedy="Its output must depend on a trainable layer or table. Look for detach, no_grad or "
                "argmax in the model and the loss, and for trainable: false.",
            )
        # DDP and TorchRec both divide gradients by the number of ranks.
        return self._scaler.scale(loss * self._world.size), (turn, loss.detach())

    def _tame(self, gradient: Tensor) -> Tensor:
        """Unscale and clip the gradient of looked-up vectors. One that overflowed in fp16 is dropped."""
        if self._scaler.is_enabled():
            gradient = torch.where(gradient.isfinite().all(), gradient / self._scaler.get_scale(), 0)
        if limit := self._train.max_table_gradient:
            gradient = gradient.clamp(-limit * self._world.size, limit * self._world.size)
        return gradient

    def _set_mode(self, turn: Turn) -> None:
        """Batch norm can learn nothing from a single row, and must learn nothing from a blank one."""
        head = self._learner.network.head.train()
        if turn.batch.size == 1:
            for module in head.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()

    def _reseed(self, turn: Turn) -> None:
        """Random draws follow from the step, so a checkpoint holds them for any number of ranks."""
        place = f"{self._seed}/{turn.step}/{turn.turns_left}/{self._world.rank}"
        seed = int.from_bytes(hashlib.blake2b(place.encode(), digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self._learner.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _warn_if_emulated(precision: str) -> None:
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported", None)
    if not (is_supported and is_supported()):
        logger.warning(
            "This processor has no %s instructions, so train.mixed_precision makes training many times "
            "slower. Leave it out.",
            precision,
        )
