"""Every operation, and arrays of each width read along the keys, across them and through one another."""

from build_kernels.expressions import diagonal, exp, log, maximum, minimum, tanh, where

AUX = ["float32", "bool", "int16", "float16"]


def score(value, batch, head, query, key, aux):
    table, _, buckets, gains = aux
    distance = diagonal(query) - key
    bias = table[head, buckets[abs(distance)] + 3] + table[batch, key] + (distance // 7 % -3) / 4
    soft = log(1 + exp(minimum(value, 20))) * gains[query] + 2 * tanh(value / 2) - value / (2 + value * value)
    return where(~(key & 1 == 1) | (query >> 1 << 1 != query), soft, maximum(-value, -1)) + bias


def mask(batch, head, query, key, aux):
    return aux[1][batch, key] ^ (key == query)


def key_range(batch, head, query, aux):
    return query - 140 - head, query + 200
