"""Which modules are fused, and what that means for the calls that their forwards make."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from ..torch_private import HOOKS, REPLICATE

STATE = "_fused_forward"
"""The attribute in which a fused module keeps its ``FusedForward``."""
OWNER = "sdc_owner"
"""The key of a node's ``Owner`` in its ``meta``."""
STAND_INS: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()
"""The functions that ``fuse`` puts in the place of forwards."""
ADDED = "forward", STATE, "__deepcopy__", "__prepare_scriptable__", "__reduce_ex__", REPLICATE
"""All that ``fuse`` may add to an instance."""
CONVS = nn.Conv1d, nn.Conv2d


class AlwaysFused(nn.Module):
    """A module whose convs are all worth a chain, even those with one group."""


def holds_work(module: nn.Module, frozen: bool = False) -> bool:
    return any(
        isinstance(m, AlwaysFused)
        or (isinstance(m, CONVS) and (m.groups > 1 or (frozen and isinstance(m, nn.Conv2d))))
        for m in module.modules()
    )


def is_block(module: nn.Module, frozen: bool = False) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and any(True for _ in module.children()) and holds_work(module, frozen)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced or wrapped this instance's forward."""
    forward = vars(module).get("forward")
    is_ours = getattr(forward, "__self__", None) is module and (
        getattr(forward, "__func__", None) in STAND_INS
    )
    return forward is not None and not is_ours


def is_wrapped(module: nn.Module) -> bool:
    """Whether other code runs around the module's forward."""
    return has_foreign_forward(module) or any(map(vars(module).get, HOOKS))


class Owner(NamedTuple):
    """The module that made a call. The reference is weak, since Dynamo's caches outlive models."""

    module: Callable[[], nn.Module | None] = lambda: None
    left_plain: bool = False
    """The innermost block around the call is not fused."""
    always_fused: bool = False


def owner_finder() -> Callable[[Sequence[nn.Module]], Owner]:
    """Gives a function of the running modules, outermost first, to use for one graph."""
    decides = functools.cache(lambda module: "forward" in vars(module) or is_block(module))

    def owner(stack: Sequence[nn.Module]) -> Owner:
        if not stack:
            return Owner()
        block = next(filter(decides, reversed(stack)), None)
        left_plain = block is not None and "forward" not in vars(block)
        always = any(isinstance(module, AlwaysFused) for module in stack)
        return Owner(weakref.ref(stack[-1]), left_plain, always)

    return owner
