"""The trial that GPU kernels must pass on first use: a check and a race against plain PyTorch."""
