"""What the CPU benchmarks time. Each workload builds one step for any of its contenders."""

from __future__ import annotations

import importlib
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import sdc_models
import sequence_models
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sdc_kernels as sk
from sdc_kernels.reorder import Reorder, shuffle_order

Step = Callable[[], object]
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


class CpuWorkload(Protocol):
    def build(self, contender: str) -> Step:
        """Contenders are "fused", "frozen", "onnxruntime", "openvino", "eager" and "compiled".

        A suffix "-nchw" or "-nhwc" sets the memory layout.
        """

    def fmas(self) -> int:
        """The fewest multiply-adds that a step can take."""


def layout_of(contender: str) -> torch.memory_format:
    return LAYOUTS[contender.partition("-")[2] or "nchw"]


def prepare(model: nn.Module, contender: str) -> Any:
    model = model.to(memory_format=layout_of(contender))
    if contender.startswith("fused"):
        return sk.fuse(model)
    return torch.compile(sk.unfuse(model)) if contender.startswith("compiled") else sk.unfuse(model)


def _from_library(library: str, name: str, options: dict[str, Any]) -> nn.Module:
    """With random weights. Nothing is downloaded."""
    if library == "timm":
        return importlib.import_module("timm").create_model(name, **options)
    if library == "transformers":
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.for_model(name, num_labels=1000, **options)
        return transformers.AutoModelForImageClassification.from_config(config)
    return importlib.import_module("torchvision.models").get_model(name, **options)


def scores_of(outputs: Any) -> Tensor:
    """Segmentation models and Hugging Face's return a dict."""
    return outputs if isinstance(outputs, Tensor) else next(iter(outputs.values()))


@dataclass(frozen=True)
class NetworkWorkload:
    """One of ours, or "LIBRARY:NAME" from torchvision, timm, transformers or sequence_models."""

    name: str
    batch: int
    options: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = (3, 224, 224)
    """Of one input to a library's model."""

    def create(self) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        library, _, name = self.name.rpartition(":")
        shape = self.shape if library else sdc_models.get_config(name).input_shape
        if not library:
            model = sdc_models.create_model(name, fused=False, **self.options)
        elif library == "sequence_models":
            model = getattr(sequence_models, name)()
        else:
            model = _from_library(library, name, self.options)
        return model, torch.randn(self.batch, *shape)

    def forward_fmas(self) -> int:
        model, images = self.create()
        return sdc_models.count_macs(model, images.shape[1:]) * self.batch


class Training(NetworkWorkload):
    def build(self, contender: str) -> Step:
        model, images = self.create()
        with torch.no_grad():
            scores = scores_of(model.eval()(images[:1]))
        labels = torch.randint(scores.size(1), (self.batch, *scores.shape[2:]))
        model = prepare(model.train(), contender)
        images = images.contiguous(memory_format=layout_of(contender))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def step() -> None:
            optimiser.zero_grad()
            F.cross_entropy(scores_of(model(images)), labels).backward()
            optimiser.step()

        return step

    def fmas(self) -> int:
        return 3 * self.forward_fmas()


class Inference(NetworkWorkload):
    def build(self, contender: str) -> Step:
        model, images = self.create()
        with torch.no_grad():
            # Statistics that suit the weights, or the values would fade into denormals.
            for module in model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.momentum = 1.0
            model.train()(torch.randn(4, *images.shape[1:]))
        model.eval()
        if contender in ("onnxruntime", "openvino"):
            return _exported(model, images, contender)
        images = images.contiguous(memory_format=layout_of(contender))
        if contender == "frozen":
            frozen = sk.freeze(model, images)
            return lambda: frozen(images)
        prepared = prepare(model, contender)
        return torch.no_grad()(lambda: prepared(images))

    def fmas(self) -> int:
        return self.forward_fmas()


def _exported(model: nn.Module, images: Tensor, runtime: str) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (images,), path, input_names=["images"], dynamo=False)
        exported = path.read_bytes()
    threads, array = torch.get_num_threads(), images.numpy()
    if runtime == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads would otherwise spin through the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(exported, options)
        return lambda: session.run(None, {"images": array})
    # Without its telemetry package, OpenVINO uses a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(exported), "CPU", settings).create_infer_request()
    return lambda: request.infer([array], share_inputs=True, share_outputs=True)


def differentiate(
    forward: Callable[[], Any], leaves: list[Tensor], layout: torch.memory_format
) -> Step:
    """Forward and backward, with fixed output gradients."""
    outputs = forward()
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    grads = [torch.randn(y.shape, dtype=y.dtype).contiguous(memory_format=layout) for y in outputs]
    return lambda: torch.autograd.grad(forward(), leaves, grads)


@dataclass(frozen=True)
class BareOp:
    """One of the three functions. ``outputs`` is the multiplier, or the 1x1 conv's width."""

    kind: str
    batch: int
    channels: int
    size: int
    stride: int = 1
    outputs: int = 1
    groups: int = 1

    def build(self, contender: str) -> Step:
        torch.manual_seed(0)
        layout, channels, stride, groups = (
            layout_of(contender),
            self.channels,
            self.stride,
            self.groups,
        )
        shape = self.batch, channels, self.size, self.size
        inputs = [
            torch.randn(shape).contiguous(memory_format=layout)
            for _ in range(1 + (self.kind == "reorder"))
        ]
        x = inputs[0]
        if self.kind == "reorder":
            weights = [torch.randn(self.outputs, 2 * channels // groups, 1, 1)]
            shuffle = Reorder(shuffle_order(2 * channels, groups))
        else:
            weights = [
                torch.randn(channels * self.outputs, 1, 3, 3)
                for _ in range(1 + (self.kind == "successive"))
            ]
        leaves = [tensor.requires_grad_() for tensor in inputs + weights]

        def fused() -> Any:
            if self.kind == "reorder":
                return sk.functional.reorder_group_conv1x1(
                    inputs, weights[0], shuffle.order, groups
                )
            if self.kind == "successive":
                return sk.functional.successive_depthwise_conv2d(
                    x, weights[0], weights[1], stride=stride
                )
            return sk.functional.depthwise_conv2d(x, weights[0], stride=stride)

        def plain() -> Any:
            if self.kind == "reorder":
                return F.conv2d(shuffle(torch.cat(inputs, 1)), weights[0], groups=groups)
            once = F.conv2d(x, weights[0], None, stride, 1, 1, channels)
            return (
                (once, F.conv2d(once, weights[1], None, 1, 1, 1, channels)) if weights[1:] else once
            )

        return differentiate(fused if contender.startswith("fused") else plain, leaves, layout)

    def fmas(self) -> int:
        each = {"successive": 18, "multiplier": 9, "reorder": 2 / self.groups}[self.kind]
        return round(
            3 * self.batch * self.channels * (self.size // self.stride) ** 2 * self.outputs * each
        )
