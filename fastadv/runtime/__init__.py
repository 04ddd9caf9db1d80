"""Makes plain PyTorch mathematics fast: precision, layer rewrites, tracing, compiling and CUDA graphs."""
