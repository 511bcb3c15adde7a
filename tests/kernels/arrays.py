"""Lays a case's sequences out as the NumPy arguments of a call, with junk in every gap."""

from dataclasses import dataclass

import numpy as np

from tests.kernels.case import DTYPES

CANARY_BYTES = 1024
JUNK_PAGES = (-1, 2**31 - 1, -(2**31), 0)


def allocate(shape, dtype, fill=np.nan, storage="contiguous"):
    """A filled array with as much of the same on both sides of it. The last axes are (row, head, dim)."""
    if storage == "by_head":
        return allocate((*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype, fill).swapaxes(-3, -2)
    if storage == "sliced":
        larger = allocate((*shape[:-3], shape[-3] + 3, shape[-2] + 1, shape[-1] + 32), dtype, fill)
        return larger[..., 1:-2, 1:, 16:-16]
    margin = CANARY_BYTES // np.dtype(dtype).itemsize
    return np.full(np.prod(shape) + 2 * margin, fill, dtype)[margin:-margin].reshape(shape)


@dataclass(frozen=True)
class Rows:
    """The leading axes of an operand, an index into them for each sequence, and the arguments that say so."""

    shape: tuple[int, ...]
    places: list
    arguments: dict


def _dense(lengths):
    return Rows((len(lengths), lengths[0]), list(range(len(lengths))), {})


def _packed(lengths, unowned, side):
    ends = np.cumsum([unowned[0], *lengths], dtype=np.int32)
    places = [slice(end - length, end) for end, length in zip(ends[1:], lengths, strict=True)]
    return Rows((ends[-1] + unowned[1],), places, {f"cu_seqlens_{side}": ends, f"max_seqlen_{side}": max(lengths)})


def _cache(lengths, capacity):
    places = [(i, slice(length)) for i, length in enumerate(lengths)]
    return Rows((len(lengths), capacity), places, {"seqlens_k": np.int32(lengths)})


def _partly_used(lengths, case, packed):
    if packed:
        room = _packed([length + case.unused for length in lengths], case.unowned, "q")
        places = [slice(place.start, place.stop - case.unused) for place in room.places]
    else:
        room = _dense([max(lengths) + case.unused] * len(lengths))
        places = [(i, slice(length)) for i, length in enumerate(lengths)]
    return Rows(room.shape, places, room.arguments | {"seqlens_q": np.int32(lengths)})


def numbers_at(rows):
    """The index into an LSE of the queries at this index."""
    if isinstance(rows, tuple):
        return rows[0], slice(None), rows[1]
    return (slice(None), rows) if isinstance(rows, slice) else rows


def _by_score(array, case):
    """With junk around it. `by_head` storage has its heads innermost, and `sliced` has padded rows."""
    if array is None:
        return None
    junk = True if array.dtype == bool else case.junk
    if case.storage == "by_head":
        placed = allocate(array.transpose(0, 2, 3, 1).shape, array.dtype, junk).transpose(0, 3, 1, 2)
    else:
        keys = array.shape[3]
        placed = allocate((*array.shape[:3], keys + (8 + -keys % 8) * (case.storage == "sliced")), array.dtype, junk)[
            ..., :keys
        ]
    placed[...] = array
    return placed


def _lists(listed, case):
    """Each is shuffled, and followed by junk."""
    if listed is None:
        return {}
    rng = np.random.default_rng(case.seed)
    is_full = listed & (rng.random(listed.shape) < 0.5 * case.two_lists)
    arguments = {"block_size": case.block_size}
    for prefix, own in [("", listed & ~is_full), ("full_", is_full)][: 1 + case.two_lists]:
        counts, order = own.sum(-1, dtype=np.int32), np.argsort(rng.random(own.shape) - own)
        indices = np.resize(np.int32(JUNK_PAGES), (*own.shape[:3], own.shape[3] + 2))[..., 1:]
        indices[..., :-1] = np.where(np.arange(own.shape[3]) < counts[..., None], order, indices[..., :-1])
        arguments |= {f"{prefix}block_counts": counts, f"{prefix}block_indices": indices}
    return arguments


def _paged(lengths, case):
    """Page 0 is all junk. The table is some columns of a wider one, and its unused entries are junk too."""
    counts = [-(-length // case.page_size) for length in lengths]
    columns = -(-(case.capacity or max(lengths) + 1) // case.page_size)
    table = np.resize(np.int32(JUNK_PAGES), (len(lengths), columns + 3))[:, 1:-2]
    free = iter(1 + np.random.default_rng(case.seed).permutation(sum(counts) + 1))
    places = []
    for pages, count, length in zip(table, counts, lengths, strict=True):
        pages[:count] = [next(free) for _ in range(count)]
        page, slot = np.divmod(np.arange(length), case.page_size)
        places.append((pages[page], slot))
    return Rows((sum(counts) + 2, case.page_size), places, {"page_table": table, "seqlens_k": np.int32(lengths)})


def _rows(case, sequences):
    len_q, len_k = [len(each.q) for each in sequences], [len(each.k) for each in sequences]
    cached = case.page_size or case.capacity is not None
    is_ragged = (len(set(len_q)) > 1 and case.unused is None) or (len(set(len_k)) > 1 and not cached)
    packed = case.packed or any(case.unowned) or is_ragged
    if case.unused is not None:
        queries = _partly_used(len_q, case, packed)
    else:
        queries = _packed(len_q, case.unowned, "q") if packed else _dense(len_q)
    if cached:
        return queries, _paged(len_k, case) if case.page_size else _cache(len_k, case.capacity)
    return queries, _packed(len_k, case.unowned, "k") if packed else _dense(len_k)


def _keys_and_values(case, rows, first):
    if case.storage == "fused":
        both = allocate((rows.shape[0], 2, *rows.shape[1:], *first.k.shape[1:]), first.k.dtype, case.junk)
        return both[:, 0], both[:, 1]
    k, v = (allocate(rows.shape + x.shape[1:], x.dtype, case.junk, case.storage) for x in (first.k, first.v))
    return k, k[..., : case.value_dim] if case.values_in_keys else v


def lay_out(case, sequences):
    """The arguments of `attention`, with `out` and `lse` full of NaN, and the place of each sequence's queries."""
    (queries, keys), first = _rows(case, sequences), sequences[0]
    q = allocate(queries.shape + first.q.shape[1:], first.q.dtype, case.junk, case.storage)
    k, v = _keys_and_values(case, keys, first)
    for sequence, rows, slots in zip(sequences, queries.places, keys.places, strict=True):
        q[rows], v[slots], k[slots] = sequence.q, sequence.v, sequence.k
    plain_options = (
        "causal",
        "window",
        "scale",
        "top_left",
        "chunk",
        "softcap",
        "dropout",
        "num_splits",
        "batch_invariant",
        "fp8_weights",
    )
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "out": allocate((*q.shape[:-1], v.shape[-1]), DTYPES[case.out_dtype], storage=case.storage),
        "lse": allocate((*queries.shape[:-1], case.heads, queries.shape[-1]), np.float32),
        "return_lse": True,
        "sinks": case.head_sinks,
        "alibi_slopes": np.stack([each.slopes for each in sequences]) if case.alibi else None,
        **{f"{name}_descale": np.stack([each.descales[name] for each in sequences]) for name in first.descales},
        **{name: getattr(case, name) for name in plain_options},
        **queries.arguments,
        **keys.arguments,
        "q_offsets": np.int32([each.offset for each in sequences]) if case.offsets else None,
        "bias": _by_score(first.bias, case),
        "mask": _by_score(first.mask, case),
        **_lists(first.blocks, case),
        "dropout_seed": case.dropout_seed if case.dropout else None,
    }
    if case.splits_q:
        arguments["q"] = allocate((*q.shape[:-1], case.value_dim), q.dtype, storage="by_head")
        arguments["q"][...], arguments["q_rope"] = q[..., : case.value_dim], q[..., case.value_dim :]
    if case.picks is not None:
        arguments["key_indices"] = np.full((*queries.shape, case.picks + 3), 2**31 - 1, np.int32)[..., 1:-2]
        for sequence, rows in zip(sequences, queries.places, strict=True):
            arguments["key_indices"][rows] = sequence.picks
    for side, rows, hint in zip("qk", (queries, keys), case.hints or (), strict=False):
        if rows.arguments:
            arguments[f"max_seqlen_{side}"] = hint
    return arguments, queries.places
