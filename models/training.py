"""The training loop.

Every random draw is seeded by its place in the run, and the learning rate depends on that place
alone. So the weights and the optimiser are all the state that a resumed run needs.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from sdc_kernels.fusion.explaining import Explanation, explain

from .checkpoint import Checkpoint
from .data.split import Augmentation, Data
from .runtime import Runtime

AMP_DTYPES = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}
SHORT_EPOCH_STEPS = 50
BATCHES_FOR_STATISTICS = 8


def _generator(*place: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))


class Trainer:
    """Advances a checkpoint, an epoch at a time."""

    def __init__(self, state: Checkpoint, data: Data, runtime: Runtime) -> None:
        self.state, self.data, self.runtime = state, data, runtime
        self.settings = settings = state.settings
        self.samples = data.splits["train"].load()
        self.rank_batch = min(settings.batch_size, self.samples) // runtime.ranks
        if self.rank_batch == 0:
            raise ValueError(f"a batch is too small to share among {runtime.ranks} processes")
        self.batch_size = self.rank_batch * runtime.ranks
        self.steps = self.samples // self.batch_size

        self.model = runtime.place_model(state.build(settings.fused), settings.fused)
        self.synchronised = self.model
        if runtime.ranks > 1:
            self.synchronised = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov and settings.momentum > 0,
            foreach=True,
        )
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=settings.amp == "fp16")
        if state.optimizer:
            self.optimizer.load_state_dict(state.optimizer)
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)

    def _batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of each whole batch. Other samples are left over in each epoch."""
        settings, runtime = self.settings, self.runtime
        order = torch.randperm(self.samples, generator=_generator(settings.seed, epoch))
        shares = order[: self.steps * self.batch_size].view(self.steps, runtime.ranks, -1)
        generator = _generator(settings.seed, epoch, 1 + runtime.rank)
        augmentation = Augmentation(settings.pad, settings.flip, generator)
        for samples in shares[:, runtime.rank]:
            inputs, targets = self.data.splits["train"].batch(samples, augmentation)
            yield runtime.place(inputs), targets.to(runtime.device)

    def _autocast(self) -> torch.autocast:
        dtype = AMP_DTYPES[self.settings.amp]
        return torch.autocast(self.runtime.device.type, dtype, enabled=dtype is not None)

    def explain(self) -> Explanation:
        """What a training step runs fused, and on what."""
        with self._autocast():
            return explain(self.model.train(), next(self._batches(0))[0])

    def _step(self, inputs: Tensor, targets: Tensor, progress: float) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate(progress)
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
                f"{what} became NaN or infinite in epoch {len(self.state.history) + 1}; "
                f"the checkpoints are from before that. Try a --lr below {self.settings.lr:g}"
            )

    def _train(self, epoch: int, on_step: Callable[[], None]) -> dict[str, float]:
        self.model.train()
        total = torch.zeros((), device=self.runtime.device)
        started = idle_since = time.perf_counter()
        loading = 0.0
        for step, (inputs, targets) in enumerate(self._batches(epoch), epoch * self.steps):
            loading += time.perf_counter() - idle_since
            # Checked a step late, so that a GPU works while the next batch loads.
            self._require_finite(math.isfinite(total), "the loss")
            total += self._step(inputs, targets, step / (self.settings.epochs * self.steps))
            on_step()
            idle_since = time.perf_counter()
        loss = sum(self.runtime.gather(float(total))) / (self.steps * self.runtime.ranks)
        self._require_finite(math.isfinite(loss), "the loss")
        seconds = time.perf_counter() - started
        return {
            "loss": loss,
            "lr": self.optimizer.param_groups[0]["lr"],
            "seconds": seconds,
            "loading_seconds": loading,
            "images_per_second": self.steps * self.batch_size / seconds,
        }

    def run_epoch(self, on_step: Callable[[], None]) -> dict[str, float]:
        state = self.state
        metrics = {"epoch": len(state.history) + 1, **self._train(len(state.history), on_step)}
        if self.steps < SHORT_EPOCH_STEPS:
            # Running statistics trail the weights by dozens of steps, which ruins short runs.
            batches = itertools.islice(self._batches(len(state.history)), BATCHES_FOR_STATISTICS)
            torch.optim.swa_utils.update_bn(batches, self.model)
        if self.runtime.ranks > 1:
            # Each rank has its own running statistics. All must score the ones that are saved.
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        weights = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.model.state_dict().items()
        }
        self._require_finite(all(t.isfinite().all() for t in weights.values()), "the weights")
        if "val" in self.data.splits:
            scores = self.runtime.evaluate(self.model, self.data.splits["val"], self.rank_batch)
            metrics |= {f"val_{name}": scores.pop(name) for name in ("loss", "count")} | scores
            self._require_finite(math.isfinite(metrics["val_loss"]), "the validation loss")
        state.model, state.optimizer = weights, self.optimizer.state_dict()
        state.scaler = self.scaler.state_dict()
        state.history.append(metrics)
        return metrics

    def best_epoch(self) -> dict[str, float] | None:
        """The metrics of the epoch that did best on validation data, if there is any."""
        if "val" not in self.data.splits or not self.state.history:
            return None
        goal = self.data.splits["val"].goal
        return max(self.state.history, key=lambda metrics: (metrics[goal], -metrics["val_loss"]))
