"""Adds a bias of shape (batch, heads, len_q, len_k) to the scores. An axis of extent 1 is broadcast."""

AUX = ["bfloat16"]


def score(value, batch, head, query, key, aux):
    return value + aux[0][batch, head, query, key]
