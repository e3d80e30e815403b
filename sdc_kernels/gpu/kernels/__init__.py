"""The Triton kernels, and the prologues and epilogues that they share."""
