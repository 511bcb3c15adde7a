"""Kernels for sm_90a."""
