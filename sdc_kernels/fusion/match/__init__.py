"""Finds the chains in a torch.fx graph, and gives a graph that runs them fused."""
