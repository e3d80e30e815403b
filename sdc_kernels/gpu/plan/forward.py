"""Plans the forward pass."""

from __future__ import annotations

import torch

from ...chain.ops import Gather
from ..records import Maps, Result, Value
from .launches import Fresh, ProgramPlan
from .planner import Planner, Setting, memory_format
from .tiling import blocks


class _ForwardPlanner(Planner):
    def plan(self) -> ProgramPlan:
        call = self.call
        self.add_fresh(Fresh((2, sum(s.channels for s in call.normed_shapes)), torch.float32))
        self.add_fresh(Fresh((self.setting.saved_bytes,), torch.uint8))
        outputs = {}
        for value in self.chain.outputs:
            fresh = Fresh(self.shapes[value], call.dtypes[value], memory_format(call.channels_last))
            outputs[value] = self.maps(value, call.channels_last, self.add_fresh(fresh))
        for value, link in enumerate(self.chain.links, self.chain.inputs):
            output = outputs.get(value)
            if not isinstance(link.op, Gather):
                if output and self.is_stored_finished(value):
                    raw, output = output, None
                else:
                    raw = self.setting.saved.get(("raw", value)) or self.maps(value)
                self._add_link(value, raw)
            if output:
                self.channelwise(None, [value], value, Result(Value(output)))
        return self.program()

    def _add_link(self, value: int, raw: Maps) -> None:
        self.raws[value] = raw
        norm = self.link(value).norm
        winners = self.setting.saved.get(("winners", value))
        moments, parts = self.compute(value, raw, bool(norm and norm.batch), winners)
        if moments and (normalizer := self.normalizer(value)):
            sizes = self.tiling.totals()
            self.launch(
                "total_statistics",
                (blocks(raw.channels, sizes["ROWS"]), 1),
                *(moments, parts, raw.channels, normalizer.mean, normalizer.variance),
                **sizes,
            )


def plan_forward(setting: Setting) -> ProgramPlan:
    """A program that takes the operands, and returns statistics, saved bytes and outputs."""
    return _ForwardPlanner(setting, len(setting.dtypes)).plan()
