"""Turns a call into lists of launches. Nothing here imports Triton."""
