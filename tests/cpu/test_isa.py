"""Choosing and loading a build of the kernels."""

import enum

import pytest

from sdc_kernels.cpu import graph, isa


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("SDC_KERNELS_ISA", "neon")
    with pytest.raises(ValueError, match="SDC_KERNELS_ISA must be one of"):
        isa.current()


@pytest.mark.parametrize("name", ["OpKind", "NormKind", "Activation"])
def test_a_build_is_refused_if_an_enum_is_swapped(cpu_backend, name, monkeypatch):
    load_afresh = isa.load.__wrapped__
    assert load_afresh(isa.current()) is isa.load(isa.current())
    *others, a, b = (member.name for member in getattr(graph, name))
    monkeypatch.setattr(graph, name, enum.IntEnum(name, [*others, b, a], start=0))
    with pytest.raises(ImportError, match=f"another {name}"):
        load_afresh(isa.current())
