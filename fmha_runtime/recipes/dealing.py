"""How a launch's tiles are dealt to its blocks: `build_kernels.attention.tickets` and `shares` explain the ways.

The host only picks a way that cannot go far wrong. The share of each block follows the real lengths, on the device.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.packs.cards import Card
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.rules import LIMIT
from fmha_runtime.problem.sizes import ceil_div, least, most, round_up
from fmha_runtime.recipes.kernels import STRETCHES
from fmha_runtime.recipes.tiling import Tiling

LEAST_SHARE = 3
"""Tiles of keys below which one more piece costs more to combine than it saves."""

COMBINED_AT_ONCE = 16
"""Up to so many pieces cost no more than two, so they may be as short as one tile."""

SHORT_RUN = 8
"""So few tiles of keys are never cut. A second launch would cost the host more than it could save the GPU."""

GOOD_PIECE, MOST_ROUNDS = 16, 4
"""Balancing tickets: pieces of so many tiles cost little to combine, and so many for each block leave a short tail."""

STRETCH_KEYS = 2048
"""Batch-invariant calls cut keys about this far apart. Each cut costs a prefill about as much as one tile of keys."""

COARSE_KEYS = 16384
"""A product in fp8 sums with about 14 bits, and drifts. So its keys are cut this far apart, and joined in float32."""

MOST_STRETCHES = 4096
"""That one launch gives to different blocks."""


@dataclass(frozen=True)
class Dealing:
    blocks: int
    team: int = 0
    """The blocks in a team, if the work is dealt by shares."""
    splits: int = 1
    partial_tiles: int = 0
    """Room for so many pieces, if tickets balance themselves."""
    counts: bool = False
    """Tickets are drawn from a counter."""
    section_tiles: int = 1
    stretch_tiles: int = 0
    """Keys are cut at multiples of so many tiles, if the call is batch-invariant or would drift."""
    carries: bool = False
    """A block may have to carry results from one stretch to the next."""

    @property
    def least_share(self) -> int:
        return 1 if self.blocks <= COMBINED_AT_ONCE * self.team else LEAST_SHARE

    @classmethod
    def of(cls, tiling: Tiling, card: Card) -> Dealing:
        problem, kernel = tiling.problem, tiling.kernel
        sms, (left, right) = card.places(kernel), problem.settings["window"]
        if problem.is_sparse:  # one head at a time, since its blocks read their keys in no common order
            return cls(least(sms, tiling.most_units), counts=tiling.units > sms)
        is_slanted = (left is None) != (right is None) or kernel.spec.variant is not None or problem.has("mask")
        section_tiles = _section_tiles(tiling, sms, card.l2_bytes) if is_slanted else 1
        can_count = kernel.cluster == 1
        is_uneven = is_slanted or problem.has("cu_seqlens_q", "seqlens_q") or has_key_lengths(problem)
        drifts = kernel.spec.kind == "fp8_weights" and problem.most_seen_keys > COARSE_KEYS
        if drifts or (problem.settings["batch_invariant"] and kernel.has(STRETCHES)):
            counts = can_count and is_uneven and tiling.units > 2 * sms
            uncut = cls(least(sms, tiling.most_units), counts=counts, section_tiles=section_tiles)
            return uncut._in_stretches(tiling, sms, COARSE_KEYS if drifts else STRETCH_KEYS)
        if not (problem.settings["num_splits"] or problem.settings["batch_invariant"]) and _could_be_lopsided(
            tiling, sms
        ):
            if kernel.has("order.partial_tiles") and (tiling.query_tiles > 1 or not kernel.has("order.team")):
                room = least(_most_pieces(sms), tiling.most_units * ceil_div(tiling.key_tiles, LEAST_SHARE))
                return cls(least(sms, room), partial_tiles=room, counts=can_count, section_tiles=section_tiles)
            has_few_rows = kernel.spec.kind == "decode" and not kernel.has("q")  # so that a decode has several tiles
            if tiling.query_tiles == 1 or has_few_rows or _leaves_half_idle(tiling, sms):
                team = _team(tiling.slabs, sms)
                return cls(sms // team * team, team=team)
        splits = problem.settings["num_splits"] or 1
        if splits > 1:
            splits = least(splits, most(ceil_div(problem.most_seen_keys, kernel.tile_k), 1))
        counts = can_count and is_uneven and tiling.units * splits > 2 * sms
        return cls(least(sms, tiling.most_units * splits), splits=splits, counts=counts, section_tiles=section_tiles)

    def _in_stretches(self, tiling: Tiling, sms: int, keys: int) -> Dealing:
        problem, kernel = tiling.problem, tiling.kernel
        if kernel.spec.arch == "sm_100f":  # it joins no stretches, so one has all the keys
            return replace(self, stretch_tiles=LIMIT)
        stretch_tiles = keys // kernel.tile_k
        carries = problem.most_seen_keys > stretch_tiles * kernel.tile_k
        carried = replace(self, stretch_tiles=stretch_tiles, carries=carries)
        if problem.settings["num_splits"] == 1 or tiling.key_tiles <= stretch_tiles:
            return carried
        if not _could_be_lopsided(tiling, sms):
            return carried
        stretches = ceil_div(tiling.key_tiles, stretch_tiles) + (problem.settings["window"][0] is not None)
        affordable = least(_most_pieces(sms) * kernel.tile_q // tiling.piece_rows, MOST_STRETCHES)
        room = least(affordable, tiling.most_units * stretches)
        return replace(carried, blocks=least(sms, room), partial_tiles=room, counts=room > 2 * sms)


def _most_pieces(sms: int) -> int:
    """That balancing tickets make of whole tiles of queries."""
    return 7 * MOST_ROUNDS * sms // 4


def has_key_lengths(problem: Problem) -> bool:
    return problem.has("seqlens_k", "cu_seqlens_k")


def is_self_attention(problem: Problem) -> bool:
    """Packed queries and keys of one length: as a rule, no sequence then has few queries and many keys."""
    if problem.has("seqlens_k") or not (problem.has("cu_seqlens_q") and problem.has("cu_seqlens_k")):
        return False
    return problem.operands["q"].shape[1] == problem.operands["k"].shape[1]


def _could_be_lopsided(tiling: Tiling, sms: int) -> bool:
    """Whether cutting tiles of queries along their keys could end the launch much sooner."""
    problem = tiling.problem
    if tiling.key_tiles <= SHORT_RUN:
        return False
    if (
        tiling.most_units * (problem.most_seen_keys // tiling.kernel.tile_k + 2) >= LIMIT
    ):  # the device adds up in 32 bits
        return False
    if not has_key_lengths(problem):
        is_flat = tiling.query_tiles == 1
        return 10 * tiling.units < 9 * round_up(tiling.units, sms) if is_flat else _leaves_half_idle(tiling, sms)
    if tiling.query_tiles > 1 and is_self_attention(problem):
        return False
    return 8 * tiling.key_tiles * sms > _least_work(tiling)  # or else the longest is lost among the many


def _least_work(tiling: Tiling) -> int:
    """In tiles of keys. A start costs as much as one, and a causal sequence has a key for each of its queries."""
    problem = tiling.problem
    if tiling.query_tiles == 1 or problem.settings["window"] != (None, 0) or problem.has("key_indices"):
        return 2 * problem.batch * tiling.slabs
    batch, rows = problem.operands["q"].shape[:2]
    mean_tiles = batch * rows // problem.batch // (2 * tiling.kernel.tile_k)
    return most(batch * rows // tiling.tokens * (1 + mean_tiles), 2 * problem.batch) * tiling.slabs


def _leaves_half_idle(tiling: Tiling, sms: int) -> bool:
    """With few queries beside the keys, so that a mask hides little."""
    return 2 * tiling.units < sms and 4 * tiling.longest <= tiling.key_tiles * tiling.kernel.tile_k


def _team(slabs: int, sms: int) -> int:
    """The largest that divides the slabs, and leaves few SMs out."""
    sizes = (size for size in range(min(slabs, 16), 0, -1) if slabs % size == 0)
    return next(size for size in sizes if sms // size * size >= 0.96 * sms)


def _section_tiles(tiling: Tiling, sms: int, l2_bytes: int) -> int:
    """Two waves even out the end of a launch, unless their keys would fill more than a third of L2."""
    k, v = (tiling.problem.operands[name] for name in "kv")
    key_bytes = tiling.kernel.tile_q * int(k.shape[3] + v.shape[3]) * ITEM_BYTES[k.dtype] // tiling.problem.group
    return min(max(l2_bytes // 3 // max(key_bytes, 1), 1), 2 * sms)
