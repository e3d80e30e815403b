"""The builds of the kernels. ``setup.py`` reads this file too, so it imports nothing."""

FEATURES = {
    "avx512": ("fma", "avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx2": ("fma", "avx2"),
    "generic": (),
}
"""Fastest first. Each is compiled with these x86 features, and loaded where the CPU has them."""
