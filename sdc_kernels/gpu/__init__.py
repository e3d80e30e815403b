"""The Triton executor. Nothing imports it until a chain asks for it."""
