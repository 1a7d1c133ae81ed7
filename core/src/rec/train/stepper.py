"""Forward, backward and update, in the job's precision, and pipelined on a GPU."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rec.errors import RecError
from rec.job.schema import Job
from rec.runtime.world import World
from rec.train.lockstep import MicroBatch
from rec.train.training_state import TrainingState

logger = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Losses:
    """A micro-batch's share of the loss and of its extra terms, on their way to the host.

    The copy is queued before backward and read after the update. So the host waits only for the forward
    pass, and a GPU still has work while the next step is prepared.
    """

    def __init__(self, loss: Tensor, terms: dict[str, Tensor]) -> None:
        self._names = list(terms)
        self._values = torch.stack([loss.detach(), *terms.values()]).to("cpu", non_blocking=True)
        self._copied: Any = torch.cuda.Event() if loss.is_cuda else None
        if self._copied:
            self._copied.record()

    def read(self) -> tuple[float, list[tuple[str, float]]]:
        if self._copied:
            self._copied.synchronize()
        loss, *terms = self._values.tolist()
        return loss, list(zip(self._names, terms, strict=True))


_Outcome = tuple[MicroBatch, _Losses]


class Stepper:
    """Fused tables learn inside backward, so what must precede their update is done to their gradient."""

    def __init__(self, job: Job, training: TrainingState, world: World) -> None:
        self._train, self._seed, self._training, self._world = job.train, job.seed, training, world
        self._scaler = training.optimizers.scaler
        self._micro_batch: MicroBatch
        head = training.network.head
        head.training_dtype = _DTYPES.get(job.train.mixed_precision or "")
        if (precision := job.train.mixed_precision) and training.device.type == "cpu" and world.is_leader:
            _warn_if_emulated(precision)
        if self._scaler.is_enabled() or job.train.max_table_gradient:
            head.on_table_gradient = self._unscale_and_clip
        wanted = training.device.type == "cuda" if job.train.pipeline is None else job.train.pipeline
        # A pipeline sends ids ahead, and a zero-collision table's rows may change hands meanwhile.
        self._is_pipelined = wanted and training.has_shards and not training.network.id_maps.by_table
        self._pipeline: Any = None
        self._is_paused = False
        self._loss_terms: list[tuple[str, float]] = []

    def learn(self, micro_batches: Iterator[MicroBatch]) -> Generator[tuple[MicroBatch, float], None, None]:
        """Learn from each micro-batch, and yield it with its share of the loss."""
        learn = self._learn_pipelined if self._is_pipelined else self._learn_in_turn
        with closing(learn(micro_batches)) as outcomes:
            while True:
                with _tf32_products() if self._train.tf32 else nullcontext():
                    if (outcome := next(outcomes, None)) is None:
                        return
                micro_batch, losses = outcome
                loss, terms = losses.read()
                self._loss_terms += terms
                yield micro_batch, loss

    def take_loss_terms(self) -> dict[str, float]:
        """The model's extra terms over the step that has just ended. Every rank must call this."""
        totals: defaultdict[str, float] = defaultdict(float)
        if self._training.network.head.model.has_loss_terms:
            own, self._loss_terms = self._loss_terms, []
            # Ranks may have different names: a blank batch has none.
            for name, share in chain.from_iterable(self._world.gather(own)):
                totals[name] += share
        return dict(totals)

    def pause(self) -> None:
        """Let the tables serve other batches. `learn` takes them back by itself."""
        if self._pipeline and not self._is_paused:
            self._pipeline.detach()
            self._is_paused = True

    def step(self) -> None:
        """With `zero_grad`, what the pipeline asks of an optimizer."""
        self._training.optimizers.step_tables(ends_step=not self._micro_batch.left_in_step)
        if not self._micro_batch.left_in_step:
            self._training.optimizers.step_layers(self._train.max_gradient_norm)

    def zero_grad(self) -> None:
        """Each update clears its own gradients, and those of layers may still be accumulating."""

    def _learn_in_turn(self, micro_batches: Iterator[MicroBatch]) -> Generator[_Outcome, None, None]:
        training = self._training
        for micro_batch in micro_batches:
            training.network.id_maps.observe(
                micro_batch.batch, self._world, partial(training.reset_rows, step=micro_batch.step)
            )
            on_device = micro_batch.to(training.device, non_blocking=True)
            on_device.batch = training.network.id_maps.remap(on_device.batch)
            scaled, outcome = self._forward(on_device)
            scaled.backward()
            self.step()
            yield outcome

    def _learn_pipelined(self, micro_batches: Iterator[MicroBatch]) -> Generator[_Outcome, None, None]:
        from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
        from torchrec.streamable import Pipelineable

        Pipelineable.register(MicroBatch)
        training = self._training
        self._pipeline = TrainPipelineSparseDist(
            training.objective, self, training.device, custom_model_fwd=self._forward
        )
        try:
            self._is_paused = False
            for outcome in iter(partial(self._pipeline.progress, micro_batches), None):
                yield outcome
                if self._is_paused:
                    # Left to itself, it would send the waiting ids again, and forget each rank's batch size.
                    self._pipeline.attach(sparse_dist=False)
                    self._is_paused = False
        finally:
            self.pause()
            self._pipeline = None

    def _forward(self, micro_batch: MicroBatch) -> tuple[Tensor, _Outcome]:
        self._micro_batch = micro_batch
        self._reseed(micro_batch)
        self._set_mode(micro_batch)
        self._training.optimizers.begin_batch()
        loss, terms = self._training.objective(micro_batch)
        if not loss.requires_grad:
            raise RecError(
                "the loss has no gradient, so nothing can be learned",
                where="model",
                remedy="Its output must depend on a trainable layer or table. Look for detach, no_grad or "
                "argmax in the model and the loss, and for trainable: false.",
            )
        # DDP and TorchRec both divide gradients by the number of ranks.
        return self._scaler.scale(loss * self._world.size), (micro_batch, _Losses(loss, terms))

    def _unscale_and_clip(self, gradient: Tensor) -> Tensor:
        """Unscale and clip the gradient of looked-up vectors. One that overflowed in fp16 is dropped."""
        if self._scaler.is_enabled():
            scale = self._scaler.scale(gradient.new_ones(()))  # `get_scale` would wait for the device.
            gradient = torch.where(gradient.isfinite().all(), gradient / scale, 0)
        if limit := self._train.max_table_gradient:
            gradient = gradient.clamp(-limit * self._world.size, limit * self._world.size)
        return gradient

    def _set_mode(self, micro_batch: MicroBatch) -> None:
        """Batch norm can learn nothing from a single row, and must learn nothing from a blank one."""
        head = self._training.network.head.train()
        if micro_batch.batch.size == 1:
            for module in head.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()

    def _reseed(self, micro_batch: MicroBatch) -> None:
        """Random draws follow from the step, so a checkpoint holds them for any number of ranks."""
        key = f"{self._seed}/{micro_batch.step}/{micro_batch.left_in_step}/{self._world.rank}"
        seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self._training.device.type == "cuda":
            torch.cuda.manual_seed(seed)


@contextmanager
def _tf32_products() -> Iterator[None]:
    """The setting belongs to the whole process, and evaluation must not inherit it."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _warn_if_emulated(precision: str) -> None:
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported", None)
    if not (is_supported and is_supported()):
        logger.warning(
            "This processor has no %s instructions, so train.mixed_precision makes training many times "
            "slower. Leave it out.",
            precision,
        )
