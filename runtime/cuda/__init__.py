"""The operations as Triton kernels, and CUDA graphs over them."""
