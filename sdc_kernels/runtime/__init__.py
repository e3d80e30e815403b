"""Runs a chain: checks its operands, picks an executor, and fits it into autograd."""
