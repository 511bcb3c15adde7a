"""Kernels on `mma.sync`, `ldmatrix` and `cp.async`, which every GPU since Ampere has."""
