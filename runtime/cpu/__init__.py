"""The decoder's operations as Numba kernels."""
