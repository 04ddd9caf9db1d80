"""Graph passes that replace groups of traced operators with Triton kernels, where those are correct and faster."""
