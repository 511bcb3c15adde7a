"""Exact attention kernels, compiled ahead of time."""
