"""Kernels for the sm_100 family."""
