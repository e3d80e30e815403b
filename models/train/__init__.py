"""Training: how a run starts, its loop, its processes and its folder."""
