"""Chains as data: their ops, shapes and calls, and their definition in plain PyTorch."""
