"""Tiles, stages and registers of the Hopper forward kernel. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace

from build_kernels.limits import (
    SHARED_BYTES,
    forward_types,
    is_wide,
    require,
    require_head_dims,
    require_kept,
    require_listed_tiles,
    require_mask_tile,
    require_shared_memory,
    tile_bytes,
)
from fmha_runtime.dtypes import FP8, HALVES, ITEM_BYTES
from fmha_runtime.packs.convention import MLA_DIMS
from fmha_runtime.packs.manifest import Spec

IN_FLIGHT_BYTES = 96 << 10
"""Of the cache, for each SM in decode. More makes memory less efficient, and less leaves it waiting for small pages."""

LEADER_COLUMNS = 256
"""Of MLA's output. A follower takes the rest."""
FOLLOWER_REGISTERS = 184
RELAYED_FLOATS = 4
"""The most that each of a leader's threads sends its follower, beside weights."""

PAIRED = "paired"
"""P V, then Q K. Warpgroups take turns, so that one's softmax falls under the others' products."""
OVERLAPPED = "overlapped"
"""Q K, then P V, under which the softmax runs. It needs registers for a second tile of weights."""
EAGER = "eager"
"""As `PAIRED`, but P V ends before Q K starts. The next keys may need its stage."""
STAGGERED = "staggered"
"""As `PAIRED`, but Q K starts in the last step of P V, when the scores can have most of the weights' registers."""
ORDERS = (PAIRED, OVERLAPPED, EAGER, STAGGERED)

FRUGAL = {"stages": 2, "helper_registers": 40, "wideners": 1}
FRUGAL_PREFILL: dict[str, int | str] = {"kept": 0, "tile_q": 128, "q_stages": 1, "order": PAIRED}


@dataclass(frozen=True)
class ForwardTuning:
    tile_q: int
    tile_k: int
    order: str
    stages: int = 2
    """Of K, and of V."""
    q_stages: int = 1
    wide_stages: int = 2
    """Of each converted copy of an fp8 cache."""
    helper_registers: int = 40
    wideners: int = 1
    """Warpgroups that widen an fp8 cache. Of two, one takes K and the other V."""
    prefetchers: int = 0
    """How many loaders, V's first, bring each tile into L2 while they wait for a stage."""
    stages_bias: bool = False
    turns: bool = False
    """Warpgroups take turns in the order `OVERLAPPED` too."""
    kept: int = 0
    """Columns of Q that stay in registers."""

    def widening_groups(self, spec: Spec) -> int:
        return min(self.wideners, (spec.kv_dtype == FP8) + (spec.kv_dtype != spec.dtype))

    def warpgroups(self, spec: Spec) -> int:
        return 1 + self.widening_groups(spec) + spec.values_in_keys + self.tile_q // 64

    def columns(self, spec: Spec) -> tuple[int, int]:
        """Of the tiles of keys and of values."""
        if spec.values_in_keys:
            return spec.head_dim - LEADER_COLUMNS, LEADER_COLUMNS
        return spec.head_dim, spec.value_dim

    def shared_bytes(self, spec: Spec) -> int:
        keys, values = ((self.tile_k, columns) for columns in self.columns(spec))
        total = 1024 + self.q_stages * tile_bytes(self.tile_q, spec.head_dim, spec.dtype)
        total += self.stages * (tile_bytes(*keys, spec.kv_dtype) + tile_bytes(*values, spec.kv_dtype))
        total += self.wide_stages * tile_bytes(*keys, spec.dtype) * (spec.kv_dtype != spec.dtype)
        is_transposed = forward_types(spec).weights == FP8
        converted = tile_bytes(*values[::-1], FP8) if is_transposed else tile_bytes(*values, "float16")
        total += self.wide_stages * converted * (spec.kv_dtype == FP8)
        total += 2 * self.tile_q * self.tile_k * self.stages_bias
        return total + 128 * (self.tile_k + 4 * RELAYED_FLOATS) * spec.values_in_keys

    def check(self, spec: Spec) -> None:
        require(spec.dtype in (*HALVES, FP8), "queries are bfloat16, float16 or float8_e4m3fn")
        require(spec.kv_dtype in (spec.dtype, FP8), "keys and values have the queries' type, or are float8_e4m3fn")
        dims = spec.head_dim, spec.value_dim
        if dims == MLA_DIMS:
            require(spec.dtype != FP8, "head dims 576/512 are for 16-bit queries")
            require(
                spec.kind == "decode" or not spec.variant, "at head dims 576/512, decode takes all of a variant's calls"
            )
            require(not (spec.general or spec.sparse), "at head dims 576/512, there is no general or sparse kernel")
            require(self.tile_q == 64, "at head dims 576/512, tile_q is 64")
        else:
            require_head_dims(spec)
        groups, helpers = self.tile_q // 64, 1 + self.widening_groups(spec)
        require(self.tile_q % 64 == 0 and 1 <= groups <= 4, "tile_q is 64, 128, 192 or 256")
        is_coarse = forward_types(spec).weights == FP8
        require(not is_coarse or spec.dtype == FP8, "fp8_weights is for float8_e4m3fn queries")
        step = 32 if is_coarse or (spec.kv_dtype == FP8 and any(d % 128 for d in dims)) else 16
        require(0 < self.tile_k <= 256 and self.tile_k % step == 0, f"tile_k is a multiple of {step} up to 256")
        require_mask_tile(spec, "tile_k", self.tile_k, self.stages_bias)
        require_listed_tiles(spec, tile_q=self.tile_q, tile_k=self.tile_k)
        require(self.order in ORDERS, f"order is one of {', '.join(ORDERS)}")
        require_kept("kept", self.kept, min(spec.head_dim, LEADER_COLUMNS), spec.dtype)
        require(2 <= self.stages <= 8, "stages is 2 to 8")
        require(1 <= self.q_stages <= 2 and 1 <= self.wide_stages <= 4, "q_stages is 1 or 2, and wide_stages 1 to 4")
        require(self.helper_registers in range(24, 73, 8), "helper_registers is a multiple of 8 from 24 to 72")
        require(1 <= self.wideners <= 2 and 0 <= self.prefetchers <= 2, "wideners is 1 or 2, and prefetchers 0 to 2")
        require(self.widening_groups(spec) < 2 or self.tile_q == 64, "two wideners need a tile_q of 64")
        require_shared_memory(self.shared_bytes(spec))
        weights = self.tile_k * (1 + (self.order == OVERLAPPED)) // (8 if is_coarse else 4)
        held = self.tile_k // 2 + weights + self.columns(spec)[1] // 2 + self.kept * ITEM_BYTES[spec.dtype] // 8
        pool = 512 // self.warpgroups(spec) // 8 * 8 * self.warpgroups(spec) - FOLLOWER_REGISTERS * spec.values_in_keys
        budget = min((pool - self.helper_registers * helpers) // groups, 248) - 16
        require(held <= budget, f"the tiles take {held} registers in each thread, and there are {budget}")


def _over_fp8(spec: Spec, dim: int) -> ForwardTuning:
    """Each tile is held twice, narrow and widened, so shared memory decides. fp8 queries need only V widened."""
    narrow_queries = spec.dtype == FP8
    if dim <= 64:
        tuning = ForwardTuning(128, 128, OVERLAPPED, q_stages=2)
    elif dim <= 128:
        tuning = ForwardTuning(128, 128, OVERLAPPED, q_stages=1 + narrow_queries, helper_registers=32)
    else:
        tuning = ForwardTuning(128, 64 if narrow_queries else 32, OVERLAPPED, helper_registers=32)
    if spec.variant or not narrow_queries:
        return replace(tuning, order=PAIRED, helper_registers=40)
    return replace(tuning, stages=3, wide_stages=3) if dim > 128 else tuning


def fp8_weights(spec: Spec) -> ForwardTuning:
    """The registers hold a tile of scores or one of weights beside an output of 256 columns, but not both."""
    return ForwardTuning(128, 128, STAGGERED, helper_registers=24)


def narrow(spec: Spec) -> ForwardTuning:
    """CLIP's 77 keys fit in one such tile, and a window of 128 in two."""
    return replace(prefill(spec), tile_k=80)


def low(spec: Spec) -> ForwardTuning:
    """For 128 tokens, as in BERT, which would leave a third warpgroup idle."""
    if max(spec.head_dim, spec.value_dim) <= 64 and spec.kv_dtype != FP8:
        return replace(prefill(spec), tile_q=128, stages=4, helper_registers=56)
    return prefill(replace(spec, head_dim=max(spec.head_dim, 128)))  # from that head dim up, there are two


def small(spec: Spec) -> ForwardTuning:
    """ViT's 197 tokens fit in two by two such tiles."""
    return replace(low(spec), tile_k=112)


def prefill(spec: Spec) -> ForwardTuning:
    tuning = _unstaged(spec)
    staged = replace(tuning, stages_bias=True)
    return staged if spec.general and staged.shared_bytes(spec) <= SHARED_BYTES else tuning


def _unstaged(spec: Spec) -> ForwardTuning:
    dim = max(spec.head_dim, spec.value_dim)
    if spec.values_in_keys:
        return _latent(spec, OVERLAPPED)
    if spec.kv_dtype == FP8:
        return _over_fp8(spec, dim)
    if is_wide(spec):
        return ForwardTuning(128, 32, PAIRED, helper_registers=56)
    if spec.variant or spec.general:  # leaves registers for their own work
        return ForwardTuning(128, 128 if dim <= 128 else 64, PAIRED, q_stages=1 + (dim <= 128), helper_registers=56)
    # With narrow heads, exponentials take about as long as products, and a third warpgroup keeps both units busy.
    if dim <= 64 and not spec.sparse:
        return ForwardTuning(192, 128, PAIRED, stages=3, q_stages=2, helper_registers=32)
    if dim <= 96 and not (spec.sparse or spec.biased):
        return ForwardTuning(192, 112 if dim <= 80 else 96, PAIRED, q_stages=2, helper_registers=32)
    if dim <= 128 and not spec.biased:
        tuning = ForwardTuning(128, 128, OVERLAPPED, q_stages=2, helper_registers=56)
        return tuning if spec.sparse else replace(tuning, turns=True, kept=16)
    if spec.value_dim <= 128 and spec.head_dim <= 192:
        return ForwardTuning(128, 128, OVERLAPPED, q_stages=1 + (dim <= 128))
    if dim <= 160 and not spec.biased:
        return ForwardTuning(128, 64, OVERLAPPED, q_stages=2)
    if spec.head_dim == spec.value_dim == 256 and not (spec.sparse or spec.biased):
        return ForwardTuning(128, 64, OVERLAPPED, turns=True)
    return ForwardTuning(128, 64 if spec.sparse else 80, PAIRED)


def _latent(spec: Spec, order: str) -> ForwardTuning:
    """The queries take a third of shared memory, so L2 has to hold what is on its way to several blocks."""
    order, prefetches = PAIRED if spec.variant else order, int(spec.kind == "forward")
    if spec.kv_dtype == FP8:
        registers = 56 if spec.biased and spec.kind == "decode" else 48
        return ForwardTuning(64, 32, order, wide_stages=3, helper_registers=registers, prefetchers=2 * prefetches)
    return ForwardTuning(64, 64, order, helper_registers=56, prefetchers=prefetches)


def decode(spec: Spec) -> ForwardTuning:
    dim, item = max(spec.head_dim, spec.value_dim), ITEM_BYTES[spec.kv_dtype]
    if spec.values_in_keys:
        return _latent(spec, EAGER)
    tile_k = 128 if dim * item <= 128 else 32 if is_wide(spec) else 64
    tuning = ForwardTuning(
        64, tile_k, PAIRED, q_stages=1 + (dim <= 128), wide_stages=1 + (dim <= 64), helper_registers=56, wideners=2
    )
    if dim * item < 128:  # heads share lines of L2, and a block that runs far ahead has them fetched twice
        return tuning
    wanted = -(-IN_FLIGHT_BYTES // (tile_k * (spec.head_dim + spec.value_dim) * item))
    deepest = (replace(tuning, stages=stages) for stages in range(wanted, 2, -1))
    return next((deep for deep in deepest if deep.shared_bytes(spec) <= SHARED_BYTES), tuning)
