"""A chain with its own copy of the weights, for inference."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..chain.building import resized
from ..chain.call import Call, autocast_dtype, checked_call, is_channels_last, remember
from ..chain.ops import Affine, Chain, Conv, Norm, Role


def _fold_norm(norm: Norm | Affine, tensors: dict[Role, Tensor]) -> list[Tensor]:
    """The weight and bias of one conv that equals a conv and its fixed norm or affine."""
    exact = {role: tensor.double() for role, tensor in tensors.items()}
    weight = exact["weight"]
    scale = exact.get("scale", weight.new_ones(len(weight)))
    if isinstance(norm, Affine):
        scale, shift = scale * norm.factor, exact.get("shift", 0.0) + norm.offset
    else:
        scale, shift = scale * torch.rsqrt(exact["variance"] + norm.eps), exact.get("shift", 0.0)
    bias = (exact.get("bias", 0.0) - exact.get("mean", 0.0)) * scale + shift
    folded = weight * scale.view(-1, 1, 1, 1), bias
    return [tensor.to(tensors["weight"].dtype).contiguous() for tensor in folded]


class FrozenChain:
    """Copies one tensor for each of ``chain.slots``, folding fixed norms into their convs."""

    def __init__(self, chain: Chain, tensors: Sequence[Tensor]) -> None:
        links, given = [], iter(tensors)
        self.tensors: list[Tensor] = []
        for link in chain.links:
            own = {role: next(given).detach() for role in link.roles}
            if isinstance(link.op, Conv) and link.norm and not link.takes_statistics:
                self.tensors += _fold_norm(link.norm, own)
                op = dataclasses.replace(link.op, bias=True)
                link = dataclasses.replace(link, op=op, norm=None)
            else:
                self.tensors += [tensor.contiguous().clone() for tensor in own.values()]
            links.append(link)
        self.chain = Chain(chain.inputs, tuple(links), chain.outputs)
        self._calls: dict[Hashable, Call] = {}

    def describe(
        self, inputs: Sequence[Tensor], sizes: Mapping[int, tuple[int, int]] | None = None
    ) -> Call:
        """``describe_call``, which here need only look at the inputs and the links' sizes."""
        traits = [(x.shape, x.dtype, x.device) for x in inputs]
        autocast = autocast_dtype(inputs[0].device.type)
        key = (autocast, is_channels_last(inputs[0]), *traits, sizes and tuple(sizes.values()))
        call = self._calls.get(key)
        if call is None:
            chain = resized(self.chain, sizes or {})
            call = checked_call(chain, [*inputs, *self.tensors], autocast, grad=False)
            call = remember(self._calls, key, dataclasses.replace(call, frozen=True))
        return call
