"""Head `h` sees every `h + 1`-th key, counted from its query. A mask may be any pattern, but skips no tile."""

from build_kernels.expressions import diagonal


def mask(batch, head, query, key, aux):
    return (diagonal(query) - key) % (head + 1) == 0
