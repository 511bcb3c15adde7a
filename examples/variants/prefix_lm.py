"""Every query sees its sequence's prefix, whose length is `aux[0][batch]`. The rest is causal."""

from build_kernels.expressions import diagonal, maximum

AUX = ["int32"]


def key_range(batch, head, query, aux):
    return 0, maximum(aux[0][batch], diagonal(query) + 1)
