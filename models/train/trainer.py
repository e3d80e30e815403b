"""The training loop.

Every random draw is seeded by its place in the run, and the learning rate depends on that place
alone. So the weights and the optimiser are all the state that a resumed run needs.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import sdc_kernels

from ..checkpoint import Checkpoint
from ..data.split import Augmentation, Data, mean_scores
from ..network import batch_norms
from ..settings import Settings
from .placement import Placement

AMP_DTYPES = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}
SHORT_EPOCH_STEPS = 50
USUAL_MOMENTUM = 0.1
"""Of BatchNorm. Some of torchvision's networks have 0.01, and MNASNet has 0.0003."""
BATCHES_FOR_STATISTICS = 8


def _seed(*place: int) -> int:
    return int(np.random.SeedSequence(place).generate_state(1)[0])


def _generator(*place: int) -> torch.Generator:
    return torch.Generator().manual_seed(_seed(*place))


def _optimizer(parameters: list[nn.Parameter], settings: Settings) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    momentum = settings.momentum
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(parameters, betas=(momentum, 0.999), foreach=True, **shared)
    nesterov = settings.nesterov and momentum > 0
    return torch.optim.SGD(parameters, momentum=momentum, nesterov=nesterov, foreach=True, **shared)


class Trainer:
    """Advances a checkpoint, an epoch at a time."""

    def __init__(self, checkpoint: Checkpoint, data: Data, placement: Placement) -> None:
        self.checkpoint, self.data, self.placement = checkpoint, data, placement
        self.settings = settings = checkpoint.settings
        self.samples = data.splits["train"].load()
        self.rank_batch = min(settings.batch_size, self.samples) // placement.ranks
        if self.rank_batch == 0:
            raise ValueError(f"a batch is too small to share among {placement.ranks} processes")
        self.batch_size = self.rank_batch * placement.ranks
        self.steps = self.samples // self.batch_size

        self.model = placement.place_model(checkpoint.build(settings.fused), settings.fused)
        trained = checkpoint.trained_parameters(self.model)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in trained)
        self.synchronised = self.model
        if placement.ranks > 1:
            self.synchronised = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = _optimizer(list(trained.values()), settings)
        self.scaler = torch.amp.GradScaler(placement.device.type, enabled=settings.amp == "fp16")
        if checkpoint.optimizer:
            self.optimizer.load_state_dict(checkpoint.optimizer)
        if checkpoint.scaler:
            self.scaler.load_state_dict(checkpoint.scaler)

    @property
    def epochs_done(self) -> int:
        return len(self.checkpoint.history)

    def _batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of each whole batch. Other samples are left over in each epoch."""
        settings, placement = self.settings, self.placement
        order = torch.randperm(self.samples, generator=_generator(settings.seed, epoch))
        shares = order[: self.steps * self.batch_size].view(self.steps, placement.ranks, -1)
        generator = _generator(settings.seed, epoch, 1 + placement.rank)
        augmentation = Augmentation(settings.pad, settings.flip, generator, settings.min_crop)
        for samples in shares[:, placement.rank]:
            inputs, targets = self.data.splits["train"].batch(samples, augmentation)
            yield placement.place(inputs, self.model), targets.to(placement.device)

    def _autocast(self) -> torch.autocast:
        dtype = AMP_DTYPES[self.settings.amp]
        return torch.autocast(self.placement.device.type, dtype, enabled=dtype is not None)

    def _training(self) -> nn.Module:
        """Under a head that trains alone, BatchNorm keeps its statistics and dropout is off."""
        return self.model.train(not self.settings.head_only)

    def explain(self) -> list[Any]:
        """The parts of a training step, as ``sdc_kernels.explain`` gives them."""
        with self._autocast():
            return sdc_kernels.explain(self._training(), next(self._batches(0))[0]).parts

    def _step(self, inputs: Tensor, targets: Tensor, step: int) -> Tensor:
        steps = self.settings.epochs * self.steps
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate(step / steps, 1 / steps)
        with self._autocast():
            loss = self.data.splits["train"].loss(self.synchronised(inputs), targets)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    def _require_finite(self, finite: bool, what: str) -> None:
        if not finite:
            raise FloatingPointError(
                f"{what} became NaN or infinite in epoch {self.epochs_done + 1}; "
                f"the checkpoints are from before that. Try a --lr below {self.settings.lr:g}"
            )

    def _train(self, epoch: int, on_step: Callable[[], None]) -> dict[str, float]:
        self._training()
        torch.manual_seed(_seed(self.settings.seed, epoch, 1 + self.placement.rank, 1))  # Dropout.
        total = torch.zeros((), device=self.placement.device)
        started = idle_since = time.perf_counter()
        loading = 0.0
        for step, (inputs, targets) in enumerate(self._batches(epoch), epoch * self.steps):
            loading += time.perf_counter() - idle_since
            # Checked a step late, so that a GPU works while the next batch loads.
            self._require_finite(math.isfinite(total), "the loss")
            total += self._step(inputs, targets, step)
            on_step()
            idle_since = time.perf_counter()
        loss = sum(self.placement.gather(float(total))) / (self.steps * self.placement.ranks)
        self._require_finite(math.isfinite(loss), "the loss")
        seconds = time.perf_counter() - started
        return {
            "loss": loss,
            "lr": self.optimizer.param_groups[0]["lr"],
            "seconds": seconds,
            "loading_seconds": loading,
            "images_per_second": self.steps * self.batch_size / seconds,
        }

    def evaluate(self, split: str) -> dict[str, float]:
        items = self.placement.score(self.model, self.data.splits[split], self.rank_batch)
        return mean_scores(items)

    def _statistics_trail(self) -> bool:
        """Running statistics trail the weights by dozens of steps, which ruins short runs."""
        momentum = min((norm.momentum or 1 for norm in batch_norms(self.model)), default=1)
        short = self.steps * (momentum / USUAL_MOMENTUM) < SHORT_EPOCH_STEPS
        return short and not self.settings.head_only

    def run_epoch(self, on_step: Callable[[], None]) -> dict[str, float]:
        checkpoint = self.checkpoint
        metrics = {"epoch": self.epochs_done + 1, **self._train(self.epochs_done, on_step)}
        if self._statistics_trail():
            batches = itertools.islice(self._batches(self.epochs_done), BATCHES_FOR_STATISTICS)
            torch.optim.swa_utils.update_bn(batches, self.model)
        if self.placement.ranks > 1:
            # Each rank has its own running statistics. All must score the ones that are saved.
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        weights = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.model.state_dict().items()
        }
        self._require_finite(all(t.isfinite().all() for t in weights.values()), "the weights")
        if "val" in self.data.splits:
            scores = self.evaluate("val")
            metrics |= {f"val_{name}": scores.pop(name) for name in ("loss", "count")} | scores
            self._require_finite(math.isfinite(metrics["val_loss"]), "the validation loss")
        checkpoint.model, checkpoint.optimizer = weights, self.optimizer.state_dict()
        checkpoint.scaler = self.scaler.state_dict()
        checkpoint.history.append(metrics)
        return metrics
