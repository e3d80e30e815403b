"""Plans the forward pass."""

from __future__ import annotations

import torch

from ...chain.ops import Gather
from ..records import Maps, Result, Value
from .launches import Fresh, ProgramPlan
from .planner import Planner
from .values import Setting, memory_format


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
                elif self.is_unstored(value):
                    raw = self.unstored(value)
                else:
                    raw = self.setting.saved.get(("raw", value)) or self.maps(value)
                self._add_link(value, raw)
            if output:
                self.channelwise(None, [value], value, Result(Value(output)))
        for value in list(self.tallies):
            self.value(value)  # Nothing read it, but its running statistics still move.
        return self.program()

    def _add_link(self, value: int, raw: Maps) -> None:
        self.raws[value] = raw
        tally = self.link(value).takes_statistics
        if raw.data is not None or tally:
            self.compute(value, raw, tally, self.setting.saved.get(("notes", value)))


def plan_forward(setting: Setting) -> ProgramPlan:
    """A program that takes the operands, and returns statistics, saved bytes and outputs."""
    return _ForwardPlanner(setting, len(setting.dtypes)).plan()
