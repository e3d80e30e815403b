"""Runs one region: as a chain where an executor takes the call, and otherwise as it was written."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...chain.building import resized
from ...chain.call import CALLS_KEPT_PER_CHAIN, Call
from ...chain.ops import Affine, Chain, Slot
from ...chain.order import Order, in_order, order_of
from ...runtime.autograd import choose_for, describe_operands
from ...runtime.backends import Choice, forced_backend
from ...runtime.folding import FrozenChain
from ...runtime.function import run_call
from ...runtime.operands import are_ordinary
from ...runtime.statistics import Running, reads_what_it_updates
from . import edges
from .asides import held_value
from .layouts import plain_orders, strides_of
from .regions import Region
from .steps import Adapter, Step

Sizes = tuple[tuple[int, int], ...]
"""One call's, for each Resize whose size varies."""


def _numbered(adapters: Sequence[Adapter | None]) -> list[tuple[int, Adapter]]:
    return [(index, adapter) for index, adapter in enumerate(adapters) if adapter]


def _chains_by_size(chain: Chain, links: Sequence[int]) -> Callable[[Sizes], Chain]:
    @functools.lru_cache(CALLS_KEPT_PER_CHAIN)
    def chain_for(sizes: Sizes) -> Chain:
        return resized(chain, dict(zip(links, sizes, strict=True))) if sizes else chain

    return chain_for


class Segment:
    """``changing`` are the tensors that other code may change before backward."""

    def __init__(self, region: Region, changing: set[Step]) -> None:
        self.region, self.chain = region, region.chain
        self.arguments = region.arguments
        self.fused, self.outcome = False, ""
        """What the latest call did, for ``explain``."""
        chain = region.chain
        self._count = len(region.inputs) + len(chain.slots)
        self._momenta = [norm.momentum for norm in region.norms]
        inputs = enumerate(region.inputs)
        self._changing = {i: region.convs_reading(x) for i, x in inputs if x.origin in changing}
        for index, (slot, tensor) in enumerate(zip(chain.slots, region.tensors, strict=True)):
            # PyTorch may not keep a scale or a shift for backward, so such a buffer may move on.
            is_affine = isinstance(chain.links[slot.link].norm, Affine)
            is_affine &= slot.role in ("scale", "shift")
            if is_affine and tensor.origin in changing and not tensor.origin.is_parameter:
                self._changing[chain.inputs + index] = []

        users = zip(region.users, chain.slots, strict=True)
        self._tensor_adapters = [step.adapters.get(slot.role) for step, slot in users]
        self._adapters = _numbered(
            [*map(edges.input_adapter, region.inputs), *self._tensor_adapters]
        )
        self._output_adapters = _numbered(list(map(edges.output_adapter, region.outputs)))

        resizes = [step for step in region.acting if step.size]
        self._resized = [region.link_of[step] for step in resizes]
        self._sides = tuple(list(map(self._getter_of, step.size)) for step in resizes)
        self._chain_for = _chains_by_size(chain, self._resized)
        if masks := len(region.dropouts):
            self._bare_for = _chains_by_size(edges.without_masks(chain, masks), self._resized)
        self._takes_operands = not (self._adapters or masks)
        """Whether the original calls can run on a chain's operands, as in a trial."""

    def _getter_of(self, side: Step | int) -> Callable[[Sequence[Any]], Any]:
        if not isinstance(side, Step):
            return lambda rest: side
        return operator.itemgetter(self.arguments.index(side.node) - self._count)

    @functools.cached_property
    def plain(self) -> Callable[..., Any]:
        """Makes the original calls."""
        graph = fx.Graph()
        given = enumerate(self.region.arguments)
        copies = {node: graph.placeholder(f"input{index}") for index, node in given}
        for node in self.region.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[step.node] for step in self.region.outputs])
        return fx.GraphModule(nn.Module(), graph).forward

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        outputs = self._run(arguments[: self._count], arguments[self._count :])
        return self.plain(*arguments) if outputs is None else outputs

    def _run(self, given: Sequence[Tensor], rest: Sequence[Any]) -> Sequence[Tensor] | None:
        region, operands = self.region, list(given)
        sizes = tuple([(h(rest), w(rest)) for h, w in self._sides]) if self._sides else ()
        try:
            for index, adapter in self._adapters:
                operands[index] = adapter(operands[index])
            call = self._describe(operands, sizes)
        except (ValueError, TypeError) as error:
            # The original calls either cope, as by broadcasting, or raise PyTorch's own error.
            if forced_backend() not in (None, "reference"):
                raise
            self.fused, self.outcome = False, str(error)
            return None
        norms = rest and list(map(Running, rest[0::3], rest[1::3], rest[2::3], self._momenta))
        obstacle = (norms or region.overwrites) and self._obstacle(call, operands, norms)
        source = self if self._takes_operands else None
        choice = Choice(None, obstacle) if obstacle else choose_for(call, operands, source, rest)
        kernels, self.outcome, _ = choice
        self.fused = kernels is not None
        if obstacle or not (self.fused or call.frozen or forced_backend() == "reference"):
            return None
        inputs = operands[: len(region.inputs)]
        if region.dropouts:  # Only now is it sure that the original calls will not draw them.
            for index, step in enumerate(region.dropouts, len(inputs)):
                operands[index] = edges.drawn(step, operands[index])
        if call.differentiable:
            for index, convs in self._changing.items():
                if not any(self._keeps_input(call, link) for link in convs):
                    operands[index] = operands[index].clone()
        outputs = list(run_call(call, kernels, operands, norms))
        for index, order, dtype in self._remade(call, kernels is None, inputs, outputs):
            outputs[index] = in_order(outputs[index], order, dtype)
        for index, adapter in self._output_adapters:
            y = adapter(outputs[index])
            # A view made without gradients could not be changed in place with them.
            outputs[index] = y if y.requires_grad else y.detach()
        return outputs

    def _describe(self, operands: list[Tensor], sizes: Sizes) -> Call:
        """Adds the operands that are no arguments."""
        if self.region.dropouts:
            count, bare = (
                len(self.region.inputs),
                describe_operands(self._bare_for(sizes), operands),
            )
            operands[count:count] = edges.blank_masks(self.region, bare, operands[:count])
        return describe_operands(self._chain_for(sizes), operands)

    def _obstacle(self, call: Call, operands: Sequence[Tensor], norms: Sequence[Running]) -> str:
        if any(call.dtypes[new] != call.dtypes[old] for new, old in self.region.overwrites):
            return "an in-place operation mixes dtypes; write it out of place"
        if reads_what_it_updates(call, operands, norms):
            return "one norm reads the statistics that another updates"
        return ""

    def _keeps_input(self, call: Call, link: int) -> bool:
        """Whether PyTorch's conv would need its input for backward, as a chain always does."""
        chain = self.chain
        trained = call.needs_grad[chain.inputs + chain.slots.index(Slot(link, "weight"))]
        casts = call.dtypes[chain.inputs + link] != call.dtypes[chain.links[link].sources[0]]
        return trained and not casts

    def _remade(
        self, call: Call, by_reference: bool, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[tuple[int, Order, torch.dtype]]:
        """The outputs that PyTorch would lay out otherwise or give another dtype, and how.

        Dtypes part under autocast, which has rules of its own for LayerNorm and for resizing.
        """
        key = "orders", by_reference, *strides_of(inputs)
        if key not in call.plans:
            orders, remade = plain_orders(self.region, call, inputs), []
            for index, (step, y) in enumerate(zip(self.region.outputs, outputs, strict=True)):
                order, dtype = orders[step], step.dtype or y.dtype
                if dtype != y.dtype or (step.axes != "nc" and order != order_of(y)):
                    remade.append((index, order, dtype))
            call.plans[key] = remade
        return call.plans[key]


class FrozenSegment(Segment):
    """Holds folded copies of its tensors, which are therefore not among its arguments."""

    def __init__(self, region: Region, changing: set[Step]) -> None:
        super().__init__(region, changing)
        del self.arguments[self.chain.inputs : self._count]
        self._adapters = [pair for pair in self._adapters if pair[0] < self.chain.inputs]

    @torch.inference_mode(False)
    def fold(self, values: dict[fx.Node, Tensor]) -> None:
        self._tensors = [held_value(step.node, values) for step in self.region.tensors]
        pairs = zip(self._tensor_adapters, self._tensors, strict=True)
        self._frozen = FrozenChain(self.chain, [adapt(t) if adapt else t for adapt, t in pairs])

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        inputs, rest = arguments[: self.chain.inputs], arguments[self.chain.inputs :]
        outputs = self._run(inputs, rest)
        return self.plain(*inputs, *self._tensors, *rest) if outputs is None else outputs

    def _describe(self, operands: list[Tensor], sizes: Sizes) -> Call:
        if not are_ordinary(operands):
            raise TypeError("an input is not an ordinary tensor")
        by_link = dict(zip(self._resized, sizes, strict=True)) if sizes else None
        call = self._frozen.describe(operands, by_link)
        operands += self._frozen.tensors
        return call
