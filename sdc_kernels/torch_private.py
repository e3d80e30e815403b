"""Every private PyTorch name that the package relies on, each behind a name of our own.

Dynamo takes seconds to import, so only the functions that need it import it.
"""

from __future__ import annotations

import contextlib
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.distributions import Distribution
from torch.utils import _device, _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# Tensors

has_storage = torch._C._has_storage
is_zero_tensor = Tensor._is_zerotensor
foreach_add_, foreach_lerp_ = torch._foreach_add_, torch._foreach_lerp_
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_map_only = _pytree.tree_map_only
native_pad = torch._C._nn.pad
"""What Dynamo records for ``F.pad``."""


def versions_of(values: Sequence[Any]) -> list[int]:
    """How often each tensor has been changed in place. Inference tensors keep no count."""
    return [x._version for x in values if isinstance(x, Tensor) and not x.is_inference()]


def matcher_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells in C++ whether others have these types, dispatch keys, dtypes, devices, sizes, strides
    and needs of a gradient. It says no where one tensor comes twice."""
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_traced(tensor: Any) -> bool:
    """Whether a compiler stands this in for an ordinary tensor."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def hint_of(size: Any) -> Any:
    """A symbolic number's value where it was first seen. None if it depends on a tensor's data."""
    return size if isinstance(size, int | float) else size.node.hint


def formula_of(size: torch.SymInt) -> tuple[list[Any], Callable[..., int] | None]:
    """The symbols in a size, and a function of their values unless it is just one of them."""
    formula = size.node.expr
    symbols = sorted(formula.free_symbols, key=str)

    def value(*values: int) -> int:
        return int(formula.subs(dict(zip(symbols, values, strict=True))))

    return symbols, None if formula.is_Symbol else value


def unknown_size() -> Any:
    """``new_dynamic_size`` breaks the graph unless users opt in, but they never see this one."""
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)


# What is at work on this thread


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def graph_is_kept() -> bool:
    """Whether backward may run again, as under ``retain_graph``. True outside of backward."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_transforming() -> bool:
    """Whether ``torch.func`` or forward-mode AD is."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_fx_tracing() -> bool:
    return fx._symbolic_trace.is_fx_symbolic_tracing()


def has_modes() -> bool:
    """Whether a dispatch or function mode is, other than the one behind a default device."""
    return torch._C._len_torch_dispatch_stack() > 0 or (
        torch._C._len_torch_function_stack() > 0
        and any(
            type(mode) is not _device.DeviceContext
            for mode in torch.overrides._get_current_function_mode_stack()
        )
    )


DispatchMode = _python_dispatch.TorchDispatchMode


def cpu_allocations(work: Callable[[], Any]) -> list[int]:
    """The bytes that each tensor on this thread takes or, if negative, returns, in order.

    The public profiler would print to stderr, and look for GPUs.
    """
    profiler = torch._C._profiler
    flags = False, True, False, False, False  # Memory alone.
    extras = profiler._ExperimentalConfig()
    torch.autograd._enable_profiler_legacy(
        profiler.ProfilerConfig(profiler.ProfilerState.CPU, *flags, extras)
    )
    try:
        work()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events]


# Modules

CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
CALL_PATH = "__call__", "_wrapped_call_impl", "_call_impl"
"""The methods between calling a module and its ``forward``."""
REPLICATE = "_replicate_for_data_parallel"


def without_compile_wrapper(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    model._apply(convert)


# Dynamo

DYNAMO_SETTINGS: dict[str, Any] = {
    # By default Dynamo leaves these unguarded, and would run a stale graph.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "assume_dunder_attributes_remain_unchanged": False,
    # It would run something else in place of these.
    "trace_numpy": False,
    "trace_autograd_ops": False,
    "rewrite_assert_with_torch_assert": False,
    "replay_side_effects": True,
    # A chain needs eps as a number, but a step counter should cause no new capture.
    "specialize_float": True,
    "allow_unspec_int_on_nn_module": True,
    "optimize_ddp": False,
    "suppress_errors": False,
}
"""What ``fuse`` captures under."""
ENTER_AUTOCAST = "_enter_autocast"
"""Its arguments are those of ``torch.autocast``, in order, and only its exit reads its result."""
MODE_SWITCHES = "_set_grad_enabled", ENTER_AUTOCAST, "_enter_inference_mode"
"""The names of the calls by which a captured graph enters a ``with`` block."""
LOG_USAGE = "_log_api_usage_once"
"""The name of a call in torchvision's forwards that touches no tensor."""
WEIGHT_NORM = "_weight_norm"
"""The name of the call that computes a weight under ``weight_norm``."""
GET_DATA = "_get_data_attr"
"""The name of the call that stands for ``tensor.data``."""


@contextlib.contextmanager
def dynamo_settings(recompile_limit: int) -> Iterator[None]:
    validates = Distribution._validate_args
    import torch._dynamo
    from torch.fx.experimental import _config as shape_config

    settings = torch._dynamo.config.patch({**DYNAMO_SETTINGS, "recompile_limit": recompile_limit})
    try:
        # A graph for any batch then serves a batch of one too.
        with settings, shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield
    finally:  # Dynamo switches it off for the whole process.
        Distribution.set_default_validate_args(validates)


def drop_captures(code: types.CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def run_captured_only(function: Function) -> Function:
    """Runs a graph that Dynamo already has for the call, and otherwise the function itself."""
    import torch._dynamo

    return torch._dynamo.run(function)


def run_while_capturing(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def cause_of_failure(error: Exception) -> tuple[BaseException, list[Any]]:
    """What made Dynamo give up, and the user's stack at that point."""
    return getattr(error, "inner_exception", error), list(getattr(error, "real_stack", None) or ())


class Translation:
    """The frame that Dynamo is capturing on this thread."""

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self._output = InstructionTranslator.current_tx().output

    @property
    def backend_name(self) -> str:
        return getattr(self._output.compiler_fn, "__name__", "")

    @property
    def is_export(self) -> bool:
        return self._output.export

    def before_backend(self, edit: Callable[[fx.GraphModule], None]) -> None:
        if edit not in self._output.register_finalizer_fns:
            self._output.add_graph_finalizer(edit)

    def guard_hooks(self) -> None:
        """Makes the graph depend on the absence of hooks, whatever Dynamo's settings say."""
        from torch._dynamo.guards import GuardBuilder, install_guard

        for guard in list(self._output.guards):
            if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
                install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))

    def latest_size_terms(self) -> int:
        """The length of the longest formula among the sizes of the latest result."""
        import sympy

        results = (node.meta.get("example_value") for node in reversed(self._output.graph.nodes))
        sizes: Any = next((result.shape for result in results if isinstance(result, Tensor)), ())
        formulas = [size.node.expr for size in sizes if not isinstance(size, int)]
        return max((len(list(sympy.preorder_traversal(f))) for f in formulas), default=0)

    def module_stacks(self) -> Callable[[fx.Node], list[nn.Module]]:
        """Gives the modules whose forwards were running at a node, outermost first."""
        met = self._output.side_effects.keepalive
        modules: dict[str, Any] = {str(id(m)): m for m in met if issubclass(type(m), nn.Module)}

        def stack(node: fx.Node) -> list[nn.Module]:
            keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
            return [modules[key] for key in keys if key in modules]

        return stack

    @property
    def misreading(self) -> str:
        """What the frame uses that Dynamo gets wrong, if anything."""
        met = self._output.side_effects.keepalive
        if self._output.random_calls or any(type(o) is random.Random for o in met):
            return "Python's random; draw with torch instead"  # Each call would draw the same.
        names = (set(code.co_names) for code in self._output.tracing_context.traced_code)
        if torch.__version__ < "2.14" and any({"isinstance", "Variable"} <= n for n in names):
            return "isinstance with Variable; test for Tensor instead"
        return ""

    @property
    def is_pure(self) -> bool:
        """Whether the frame does nothing but run its graph and build its result."""
        from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

        effects, new = self._output.side_effects, (AttributeMutationNew, ValueMutationNew)
        return not effects.tensor_hooks and all(
            isinstance(changed.mutation_type, new) for changed in effects._get_modified_vars()
        )
