"""Runs one region: as a chain where an executor takes the call, and otherwise as it was written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.backends import choose, forced_backend
from ..chain.call import Call, describe_call, is_channels_last
from ..runtime.folding import FrozenChain
from ..runtime.autograd import run_call
from . import codegen
from .guard import ORDINARY, Fetch
from .regions import Region


class Segment:
    def __init__(self, region: Region) -> None:
        self.region, self.chain = region, region.chain
        self.fetch, self.norms = Fetch(region.places), region.norms
        self.overwrites = region.overwrites
        statements = [(node, None) for node in region.nodes]
        self.plain = codegen.build(region.arguments, statements, region.outputs)
        """Makes the original calls."""
        self.flat = [index for index, node in enumerate(region.outputs) if node.flat]
        sources = enumerate(region.layout_sources)
        self.relaid = [(i, None if s is None else sorted(s)) for i, s in sources if s != {0}]
        """The outputs that may be NCHW in PyTorch even when the first input is channels-last."""
        self.text = ""
        """The chain as the custom ops take it. Filled in for ``torch.compile``."""
        self.fused, self.outcome = False, ""
        """What the latest call did, for ``explain``."""

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        outputs = self.run(arguments[: self.chain.inputs])
        if outputs is None:
            return self.plain(*arguments)
        if self.relaid and is_channels_last(arguments[0]):
            outputs = list(outputs)
            for index, sources in self.relaid:
                # Callers may go on to use view.
                if sources is None or not all([is_channels_last(arguments[i]) for i in sources]):
                    outputs[index] = outputs[index].contiguous()
        if self.flat:
            outputs = [y.flatten(1) if i in self.flat else y for i, y in enumerate(outputs)]
        return outputs

    def decline(self, reason: object) -> None:
        self.fused, self.outcome = False, str(reason)

    def unsuited(self, error: Exception) -> None:
        """The original calls either cope, as by broadcasting, or raise PyTorch's own error."""
        if forced_backend() not in (None, "reference"):
            raise error
        self.decline(error)

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if torch.compiler.is_dynamo_compiling():
            from .compiling import run_segment

            return run_segment(self, inputs)
        if not ORDINARY.issuperset(map(type, inputs)):
            self.unsuited(TypeError("an input is not an ordinary tensor"))
            return None
        try:
            call, operands = self.describe(inputs)
        except (ValueError, TypeError) as error:
            self.unsuited(error)
            return None
        if any(call.dtypes[new] != call.dtypes[old] for new, old in self.overwrites):
            self.decline("an in-place operation mixes dtypes")
            return None
        executor, self.outcome = choose(call)
        self.fused = executor is not None
        if executor is None and not call.frozen and forced_backend() != "reference":
            return None
        return run_call(call, executor, operands, self.norms)

    def describe(self, inputs: Sequence[Tensor]) -> tuple[Call, list[Tensor]]:
        operands = [*inputs, *self.fetch()]
        return describe_call(self.chain, operands), operands


class FrozenSegment(Segment):
    """Holds folded copies of the weights."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        # A Linear's weight becomes that of a 1x1 conv.
        tensors = [t[:, :, None, None] if t.dim() == 2 else t for t in self.fetch()]
        with torch.inference_mode(False):
            self.frozen = FrozenChain(self.chain, tensors)

    def describe(self, inputs: Sequence[Tensor]) -> tuple[Call, list[Tensor]]:
        return self.frozen.describe(inputs), [*inputs, *self.frozen.tensors]
