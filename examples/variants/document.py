"""A query sees its own document. `documents[batch, token]` says which that is, and `starts[batch, d]` where `d` starts.

`starts` ends with the number of tokens. Add `causal=True` to hide later tokens.
"""

AUX = ["int32", "int32"]


def key_range(batch, head, query, aux):
    documents, starts = aux
    document = documents[batch, query]
    return starts[batch, document], starts[batch, document + 1]
