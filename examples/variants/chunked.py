"""Causal attention within chunks of `aux[0][0]` tokens."""

from build_kernels.expressions import diagonal

AUX = ["int32"]


def key_range(batch, head, query, aux):
    position, chunk = diagonal(query), aux[0][0]
    return position - position % chunk, position + 1
