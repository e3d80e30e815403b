"""One forward and backward pass on made-up operands, and how far two such passes differ."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Kernels
from ..function import run_call
from ..measuring import as_floats, gap
from ..statistics import Running
from .samples import Situation

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Results = dict[str, list[Tensor]]
"""By a name for people to read. A link's tensors go together."""
GRADIENT = "the gradient"


@dataclasses.dataclass(frozen=True)
class Step:
    situation: Situation
    operands: list[Tensor]
    grad_outputs: list[Tensor]

    def in_float64(self) -> Step:
        operands, grads = ([t.double() for t in ts] for ts in (self.operands, self.grad_outputs))
        return Step(self.situation._replace(autocast=None), operands, grads)

    def in_tf32(self) -> Step:
        """Shows what TF32 may cost, though cuDNN may pass it up. Float16 has the same digits."""
        if self.situation.autocast or torch.bfloat16 in self.situation.dtypes:
            return self
        return Step(
            self.situation._replace(autocast=torch.float16), self.operands, self.grad_outputs
        )

    def fresh_norms(self) -> list[Running]:
        """With a momentum of 1, they end up holding the batch's own statistics."""
        widths = [shape.channels for shape in self.situation.call.normed_shapes]
        like = self.operands[0]
        zeros = like.new_zeros(2, sum(widths), dtype=torch.promote_types(like.dtype, torch.float32))
        pairs = zip(zeros[0].split(widths), zeros[1].split(widths), strict=True) if widths else ()
        return [Running(mean, variance, None, 1.0) for mean, variance in pairs]

    def forward_on(self, kernels: Kernels | None, norms: Sequence[Running]) -> Forward:
        return lambda operands: run_call(self.situation.call, kernels, operands, norms)

    def take(self, forward: Forward) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns the outputs, and the gradients that the call needs."""
        call, autocast = self.situation.call, self.situation.autocast
        needs = zip(self.operands, call.needs_grad, strict=True)
        leaves = [t.detach().requires_grad_() if needed else t for t, needed in needs]
        casts = torch.autocast(call.device.type, autocast, autocast is not None, False)
        with torch.set_grad_enabled(call.differentiable), casts:
            outputs = forward(leaves)
        if not call.differentiable:
            return outputs, ()
        pairs = [(y, g) for y, g in zip(outputs, self.grad_outputs, strict=True) if y.requires_grad]
        ys, gs = [y for y, _ in pairs], [g.reshape(y.shape) for y, g in pairs]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        grads = torch.autograd.grad(ys, wanted, gs, materialize_grads=True)
        return [y.detach() for y in outputs], grads

    def results(self, kernels: Kernels | None) -> Results:
        call, chain = self.situation.call, self.situation.call.chain
        outputs, grads = self.take(self.forward_on(kernels, norms := self.fresh_norms()))
        results: Results = collections.defaultdict(list)
        for link, norm in zip(chain.batch_normed, norms, strict=True):
            results[f"the statistics of link {link}"] += norm.mean, norm.variance
        for index, output in enumerate(outputs):
            results[f"output {index}"].append(output)
        owners = [f"input {index}" for index in range(chain.inputs)]
        owners += [f"link {slot.link}'s parameters" for slot in chain.slots]
        trained = [owner for owner, needed in zip(owners, call.needs_grad, strict=True) if needed]
        for owner, grad in zip(trained, grads, strict=True):
            results[f"{GRADIENT} of {owner}"].append(grad)
        return results


class _Measure(NamedTuple):
    name: str
    member: int
    order: float


class Yardstick:
    """Gives the relative errors of other results.

    A link's tensors share the scale of the largest, since one of them may cancel to nothing, as
    does the gradient of a bias ahead of a norm.
    """

    def __init__(self, step: Step, wanted: Results) -> None:
        self._wanted = wanted
        members = [(name, index) for name, group in wanted.items() for index in range(len(group))]
        self._measures = [_Measure(*member, 2) for member in members]
        # One bad pixel would vanish in a norm.
        self._measures += [_Measure(*m, math.inf) for m in members if m[0].startswith("output")]
        sizes = self._sizes({n: list(map(torch.zeros_like, group)) for n, group in wanted.items()})
        self.is_finite = all(map(math.isfinite, sizes.values()))
        # All of a link's gradients may cancel. Their terms are about as large as those sent in.
        sent = max(
            (float(g.float().norm()) / g.size(1) ** 0.5 for g in step.grad_outputs), default=0
        )
        self._scales = {
            name: max(size, 0.03 * sent if name.endswith("parameters") else 1e-30)
            for name, size in sizes.items()
        }

    def _sizes(self, found: Results) -> dict[str, float]:
        """Of the differences: their root mean square, or their largest element."""
        wanted, sizes = self._wanted, collections.defaultdict[str, float](float)
        gaps = {
            m: gap(found[m.name][m.member], wanted[m.name][m.member], m.order)
            for m in self._measures
        }
        for (name, member, order), size in as_floats(gaps).items():
            label = name if order == 2 else f"an element of {name}"
            sizes[label] = max(sizes[label], size / wanted[name][member].numel() ** (1 / order))
        return sizes

    def errors(self, found: Results) -> dict[str, float]:
        return {name: size / self._scales[name] for name, size in self._sizes(found).items()}
