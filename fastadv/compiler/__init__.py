"""Traces a function of tensors, optimizes its graph, and replays it compiled or as a CUDA graph."""
