"""Seeded random chains, through the functions, the layers and blocks, and ``fuse``."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Any

import sdc_models
import torch
from user_blocks import USER_BLOCKS, draw_options
from workloads import LAYOUTS, Step, differentiate, layout_of, prepare

import sdc_kernels as sk

BLOCKS = "sdc", "sdc", "dpd", "psd"
OPS = "successive", "depthwise", "reorder"
ACTIVATIONS = "relu", "relu6", "silu", "hardswish"
MOST_ELEMENTS = 3_000_000
"""In the input. It keeps the whole suite to a few minutes."""


@dataclass(frozen=True)
class RandomChain:
    kind: str
    interface: str
    shape: tuple[int, int, int, int]
    layout: str
    training: bool
    bfloat16: bool
    options: dict[str, Any]

    @classmethod
    def draw(cls, seed: int, index: int) -> RandomChain:
        rng = random.Random(f"{seed} {index}")

        def between(low: int, high: int) -> int:
            return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

        kind, training = (
            rng.choice([*BLOCKS, *OPS, *USER_BLOCKS, "lone", "inverted"]),
            rng.random() < 0.6,
        )
        groups, stride = (
            rng.choice([1, 2, 3, 4]) if kind in ("sdc", "reorder") else 1,
            rng.choice([1, 1, 2]),
        )
        while True:
            height = between(1, 256)
            width = height if rng.random() < 0.6 else between(1, 256)
            shape = between(1, 512), groups * between(3, 160 // groups), height, width
            samples = shape[0] * math.ceil(height / 2) * math.ceil(width / 2)
            if math.prod(shape) <= MOST_ELEMENTS and samples > 1:
                break
        channels, factor, kernel = shape[1], rng.randint(1, 6), rng.choice([3, 3, 3, 5, 7])
        outputs = rng.choice([channels, groups * between(2, 160 // groups)])
        activation = rng.choice(list(ACTIVATIONS))
        interface = (
            "fuse"
            if kind in USER_BLOCKS
            else "layer"
            if kind in BLOCKS
            else rng.choice(["function", "layer"])
        )
        extras = (
            {"norm": True, "activation": activation}
            if interface == "layer" and rng.random() < 0.6
            else {}
        )
        merge = rng.choice(["add", "concat", "none"])
        options: dict[str, dict[str, Any]] = {
            "sdc": {
                "out_channels": outputs + channels * (merge == "concat"),
                **{
                    "stride": stride,
                    "expansion": factor,
                    "groups": groups,
                    "merge": merge,
                    "kernel_size": kernel,
                },
                "pool": rng.choice(["avg", "max"]),
                "stride_in": rng.choice(["depthwise", "expand"]),
                "reorder": rng.choice(["shuffle", "none", "random"]),
                "successive": rng.random() < 0.8,
            },
            "dpd": {"out_channels": outputs, "stride": stride, "multiplier": factor},
            "psd": {"width": max(outputs // factor, 1), "stride": stride, "multiplier": factor},
            "successive": {"kernel_size": kernel, "stride": stride, **extras},
            "depthwise": {"multiplier": factor, "kernel_size": kernel, "stride": stride, **extras},
            "reorder": {"out_channels": outputs, "groups": groups, **extras},
        }
        return cls(
            kind,
            interface,
            shape,
            rng.choice(list(LAYOUTS)),
            training,
            rng.random() < 0.25,
            options.get(kind) or draw_options(rng, kind, shape[2:], outputs, factor),
        )

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        mode += " bf16" if self.bfloat16 else " fp32"
        shape = "x".join(map(str, self.shape))
        options = " ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.kind} {self.interface} {shape} {self.layout} {mode} {options}"

    def contenders(self) -> list[str]:
        return [f"fused-{self.layout}", "eager-nhwc", "eager-nchw"]

    def _module(self) -> Any:
        kinds: dict[str, Any] = {
            **USER_BLOCKS,
            "sdc": sk.SdcBlock,
            "dpd": sk.DPDBlock,
            "psd": sk.PSDBlock,
            "successive": sk.SuccessiveDepthwiseConv2d,
            "depthwise": sk.DepthwiseConv2d,
            "reorder": sk.ReorderGroupConv1x1,
        }
        torch.manual_seed(0)
        return kinds[self.kind](self.shape[1], **self.options).train(self.training)

    def _as_function(self, module: Any) -> Any:
        weights, stride = list(module.parameters()), self.options.get("stride")
        if self.kind == "reorder":
            order, groups = module.reorder.order, self.options["groups"]
            return lambda x: sk.functional.reorder_group_conv1x1(x, weights[0], order, groups)
        function = getattr(
            sk.functional,
            "depthwise_conv2d" if self.kind == "depthwise" else "successive_depthwise_conv2d",
        )
        return lambda x: function(x, *weights, stride=stride)

    def build(self, contender: str) -> Step:
        """A peer that prefers the other layout gets it, but has to convert the input."""
        module, layout = prepare(self._module(), contender), layout_of(contender)
        run = (
            self._as_function(module)
            if self.interface == "function" and contender.startswith("fused")
            else module
        )
        x = torch.randn(self.shape, dtype=torch.bfloat16 if self.bfloat16 else torch.float32)
        x = x.contiguous(memory_format=LAYOUTS[self.layout]).requires_grad_(self.training)

        def forward() -> Any:
            if not self.bfloat16:
                return run(x.contiguous(memory_format=layout))
            with torch.autocast("cpu", torch.bfloat16):
                return run(x.contiguous(memory_format=layout))

        return (
            differentiate(forward, [x, *module.parameters()], layout)
            if self.training
            else torch.no_grad()(forward)
        )

    def fmas(self) -> int:
        macs = sdc_models.count_macs(sk.unfuse(self._module()), self.shape[1:])
        return macs * self.shape[0] * (3 if self.training else 1)
