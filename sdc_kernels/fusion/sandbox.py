"""Runs a forward's Python code so that it can change nothing, and notes all that it reads.

Each function is rebuilt over watched globals, and sees stand-ins for modules. Whatever has no
stand-in, such as a random generator, a logger or a config object, ends the trace. Nothing global is
patched, so other threads may go on using the model.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from .definitions import DEFINITIONS, qualified_name
from .guard import Evidence
from .nodes import Node, Untraceable
from .symbols import CONSTANTS, Symbol

_PURE: set[Any] = {abs, all, any, bool, dict, divmod, enumerate, float, getattr, hasattr, int, iter}
_PURE |= {len, list, map, max, min, next, range, reversed, round, set, slice, sorted, str, sum, zip}
_PURE |= {tuple, OrderedDict, functools.reduce, itertools.chain, itertools.islice}
_SETS_STATE = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_STEADY = ("_modules", "training")
_ABSENT = object()
_LEGACY_CLASSES = type(torch.FloatTensor), type(torch.autograd.Variable)
"""Whether a tensor is an instance of such a class does not follow from its type."""


class Override:
    """An instance's own attribute that does just what its class's method of that name does."""


@functools.lru_cache(maxsize=1024)
def _inspect(code: types.CodeType) -> tuple[str, bool]:
    """What the code does that stand-ins would miss, and if it asks whether a local is None."""
    tests_none = False
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        name, before = step.opname, steps[index - 1]
        rebinds = name == "STORE_DEREF" and step.argval in code.co_freevars
        if name in _SETS_STATE or rebinds:
            return "it changes state outside itself", False
        if name == "PUSH_EXC_INFO" or name.startswith("MATCH_"):
            return "it has a try, with or match statement", False
        if name == "IS_OP" and before.opname != "LOAD_CONST":
            return "it compares objects by identity", False
        if name == "IS_OP" or name.endswith("_NONE"):
            operand = steps[index - 2] if name == "IS_OP" else before
            tests_none |= operand.opname != "LOAD_ATTR"
    inner = [_inspect(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return next((why for why, _ in inner if why), ""), tests_none or any(t for _, t in inner)


class StandIn:
    """Takes the place of a module, a class or a Python module."""

    __slots__ = ("parts",)

    def __init__(self, sandbox: Sandbox, real: Any) -> None:
        self.parts = sandbox, real

    def __getattribute__(self, name: str) -> Any:
        sandbox, real = _parts(self)
        return sandbox.attribute(real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sandbox, real = _parts(self)
        if not isinstance(real, nn.Module):
            raise Untraceable(f"it makes a {real.__name__}")
        return sandbox.call_module(real, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and type(_parts(self)[1]) in (nn.Sequential, nn.ModuleList):
            return _Layers(list(self)[key])
        return self.__getitem__(key)

    # Attribute access finds the real class's methods, so these do not recurse.
    def __iter__(self) -> Iterator[Any]:
        return self.__iter__()

    def __len__(self) -> int:
        return self.__len__()

    def __bool__(self) -> bool:
        if hasattr(self, "__bool__"):
            return self.__bool__()
        return not hasattr(self, "__len__") or len(self) > 0

    def __repr__(self) -> str:
        raise Untraceable("it turns a module or a class into text")


def _parts(stand_in: StandIn) -> tuple[Sandbox, Any]:
    return object.__getattribute__(stand_in, "parts")


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return _parts(value)[1] if type(value) is StandIn else value


class _Layers(tuple[Any, ...]):
    """A slice of a Sequential."""

    def __call__(self, x: Any) -> Any:
        return functools.reduce(lambda y, layer: layer(y), self, x)


def _isinstance(value: Any, classes: Any) -> bool:
    if type(value) is _Layers or (type(value) is immutable_dict and _real(classes) is not dict):
        raise Untraceable("it asks for the type of a container")
    if type(value) is not Symbol:
        return isinstance(_real(value), _real(classes))
    if not value._node.is_tensor:
        raise Untraceable("it asks for the type of a result")
    place = value._node.place
    return issubclass(type(place.space[place.name]) if place else Tensor, _real(classes))


def _probe(function: Callable[..., Any], value: Any, *args: Any) -> Any:
    """``hasattr`` and ``getattr``, unless what stands for the value has other attributes."""
    kind = type(value)
    if kind is functools.partial or (kind is Symbol and not value._node.is_tensor):
        raise Untraceable("it looks for an attribute of a function or a result")
    return function(value, *args)


_PROBES = {f.__name__: functools.partial(_probe, f) for f in (getattr, hasattr)}


def class_attribute(classes: tuple[type, ...], name: str) -> Any:
    for cls in classes:
        if name in cls.__dict__:
            return cls.__dict__[name]
    return _ABSENT


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        self.sandbox, self.real = sandbox, real

    def __missing__(self, name: str) -> Any:
        if name in self.real:
            return self.sandbox.setting(self.sandbox.evidence.read(self.real, name), None)
        if name == "super":
            return self.sandbox.super
        if name in _PROBES:
            return _PROBES[name]
        return _isinstance if name == "isinstance" else self.sandbox.admit(getattr(builtins, name))


class _Super:
    def __init__(self, find: Callable[[str], Any]) -> None:
        self.find = find

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)


class Sandbox:
    real = staticmethod(_real)

    def __init__(self) -> None:
        self.evidence = Evidence()
        self.tests_none = False
        self._stand_ins: dict[int, StandIn] = {}
        self._functions: dict[Hashable, Any] = {}

    def call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def record(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def add(self, node: Node) -> Symbol:
        raise NotImplementedError

    def setting(self, value: Any, holder: Any) -> Any:
        """``admit``, for a value that other code could change while the forward runs."""
        raise NotImplementedError

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Functions that are equal outside must be equal inside."""
        if key not in self._functions:
            self._functions[key] = make()
        return self._functions[key]

    def admit(self, value: Any) -> Any:
        """What traced code gets for a value from outside."""
        kind = type(value)
        if kind in CONSTANTS or kind in (Symbol, StandIn):
            return value
        if kind is tuple:
            return tuple(map(self.admit, value))
        if kind is list:
            return immutable_list(map(self.admit, value))
        if kind in (dict, OrderedDict):
            return immutable_dict(map(self.admit, value.items()))
        if kind is functools.partial:
            function, args, kwargs = self.admit((value.func, value.args, value.keywords))
            return self._once(value, lambda: functools.partial(function, *args, **kwargs))
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return self.bind(value.__func__, value.__self__)
        if kind in (type, types.BuiltinFunctionType) and value in _PURE:
            return value
        if isinstance(value, nn.Module | type | types.ModuleType) and kind not in _LEGACY_CLASSES:
            return self._stand_ins.setdefault(id(value), StandIn(self, value))
        if kind in (types.FunctionType, types.BuiltinFunctionType):
            name = qualified_name(value)
            if name in DEFINITIONS:
                return self._once(value, lambda: functools.partial(DEFINITIONS[name], self))
            if name.startswith(("math.", "_operator.")):
                return value
            if name.startswith("torch."):
                return self._once(value, lambda: functools.partial(self.record, value))
            if kind is types.FunctionType:
                return self._rebuild(value)
        raise Untraceable(f"it uses {getattr(value, '__qualname__', f'a {kind.__name__}')}")

    def _rebuild(self, function: types.FunctionType) -> Callable[..., Any]:
        code = function.__code__
        obstacle, tests_none = _inspect(code)
        if obstacle:
            raise Untraceable(obstacle)
        self.tests_none |= tests_none
        cells = tuple(
            types.CellType(self.setting(self._cell_contents(cell), cell))
            for cell in function.__closure__ or ()
        )
        space, defaults = _Globals(self, function.__globals__), self.admit(function.__defaults__)
        rebuilt = types.FunctionType(code, space, None, defaults, cells)
        rebuilt.__kwdefaults__ = self.admit(function.__kwdefaults__)
        return self._once((function, "rebuilt"), lambda: rebuilt)

    def _cell_contents(self, cell: types.CellType) -> Any:
        return self.evidence.observe(id(cell), functools.partial(getattr, cell), "cell_contents")

    def bind(self, member: Any, module: nn.Module | None) -> Any:
        """A class's member as seen through an instance, or through the class itself."""
        if type(member) is staticmethod:
            return self.admit(member.__func__)
        if type(member) is property and module is not None:
            return self.bind(member.fget, module)()
        if type(member) is not types.FunctionType:
            return self.setting(member, module)
        # ``functools.wraps`` lends a known name to other code.
        definition = "__wrapped__" not in vars(member) and DEFINITIONS.get(qualified_name(member))
        function = functools.partial(definition, self) if definition else self._rebuild(member)
        if module is None:
            return function
        bound = functools.partial(function, self.admit(module))
        return self._once((member, id(module)), lambda: bound)

    def _member(self, classes: tuple[type, ...], name: str) -> Any:
        return self.evidence.observe(classes, functools.partial(class_attribute, classes), name)

    def super(self, *args: Any) -> _Super:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        cls, module = _real(args)
        bases = type(module).__mro__
        later = bases[bases.index(cls) + 1 :]
        return _Super(lambda name: self.bind(self._member(later, name), module))

    def attribute(self, real: Any, name: str) -> Any:
        if isinstance(real, type):
            member = self._member(real.__mro__, name)
            return self.bind(member, None)
        own = vars(real)
        if isinstance(real, types.ModuleType):
            if name not in own:
                raise Untraceable(f"it uses {real.__name__}.{name}")
            return self.setting(self.evidence.read(own, name), real)
        if any(name in own[space] for space in _REGISTRIES) and (
            name in own or class_attribute(type(real).__mro__, name) is not _ABSENT
        ):
            raise Untraceable(f"it has two attributes named {name}")
        if name in real._parameters or name in real._buffers or isinstance(own.get(name), Tensor):
            place = self.evidence.locate(real, name)
            if place is None and name in real._buffers:
                return self.setting(None, real)
            return place and self.add(Node(getattr, (real, name), place=place))
        if name in real._modules:
            return self.admit(self.evidence.read(own, "_modules")[name])
        value = self.evidence.read(own, name)
        if name in own and not isinstance(value, Override):
            if value is None:  # Assigning a Parameter or a module moves the name elsewhere.
                self.evidence.read_presence(own, name)
            return self.admit(value) if name in _STEADY else self.setting(value, real)
        member = self._member(type(real).__mro__, name)
        if type(member) is not types.FunctionType:
            self.evidence.read_presence(own, name)
        if member is not _ABSENT:
            return self.bind(member, real)
        if type(real).__getattr__ is not nn.Module.__getattr__:
            raise Untraceable("it defines __getattr__")
        for space in _REGISTRIES:
            self.evidence.read_presence(own[space], name)
        self.setting(None, real)
        raise AttributeError(name)
