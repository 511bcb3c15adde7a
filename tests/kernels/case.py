"""A test case: the sizes, storage and options of one call, and random data for it."""

import itertools
from dataclasses import dataclass, fields, replace

import ml_dtypes
import numpy as np

from fmha_runtime.commands.reference import Reference
from fmha_runtime.packs.manifest import Spec
from fmha_runtime.problem import dropout

FP8 = "float8_e4m3fn"
DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, FP8: ml_dtypes.float8_e4m3fn}


@dataclass(frozen=True)
class Sparse(Reference):
    picks: np.ndarray | None = None

    def _ahead(self, rows, len_q, len_k):
        """NaN for a key that its row does not list."""
        listed = np.zeros((len(rows), len_k + 1), bool)
        np.put_along_axis(listed, np.maximum(self.picks[rows], -1), True, axis=1)
        return np.where(listed[:, :-1], super()._ahead(rows, len_q, len_k), np.nan)

    def _visible(self, ahead):
        return super()._visible(ahead) & ~np.isnan(ahead)


@dataclass
class Sequence:
    """One sequence's operands, (row, head, dim) in the dtypes of the call. Tests edit them in place."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    slopes: np.ndarray | None
    offset: int | None
    picks: np.ndarray | None
    """`key_indices`."""
    descales: dict[str, np.ndarray]
    """For each fp8 operand, by its name: a factor for each KV head."""
    index: int = 0
    bias: np.ndarray | None = None
    mask: np.ndarray | None = None
    """The whole batch's."""
    blocks: np.ndarray | None = None
    """Likewise, whether each block of queries lists each block of keys."""

    def part_of(self, array):
        own = array[min(self.index, len(array) - 1)]
        return own[:, : len(self.q) if own.shape[1] > 1 else 1, : len(self.k) if own.shape[2] > 1 else 1]

    def real(self, name):
        """The numbers that an operand stands for."""
        stored, descale = getattr(self, name), self.descales.get(name, np.ones(1))
        return stored.astype(np.float64) * np.repeat(descale, stored.shape[1] // len(descale))[:, None]


@dataclass(frozen=True, repr=False)
class Case:
    len_q: int | tuple[int, ...]
    len_k: int | tuple[int, ...]
    """One length for each sequence, or one for all."""
    heads: int = 2
    kv_heads: int = 1
    dim: int = 64
    value_dim: int | None = None
    dtype: str = "bfloat16"
    kv_dtype: str | None = None

    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    scale: float | None = None
    softcap: float | None = None
    sinks: tuple[float, ...] | None = None
    """Repeated over the heads."""
    alibi: bool = False
    offsets: tuple[int, ...] | None = None
    """`q_offsets`, repeated over the sequences."""
    top_left: bool = False
    chunk: int | None = None
    bias: str | None = None
    mask: str | None = None
    """The axes among "bhqk" along which each is not broadcast."""
    bias_dtype: str | None = None
    mask_kind: str = "random"
    """Or `ranges`: each row sees one run of keys, or none."""
    dropout: float = 0.0
    blocks: str | None = None
    """The axes among "bh" along which the lists of blocks differ."""
    block_size: int | None = None
    two_lists: bool = False
    hints: tuple[int | None, int | None] | None = None
    """`max_seqlen_q` and `max_seqlen_k` in place of the true ones, where the lengths are on the device."""
    num_splits: int | None = None
    batch_invariant: bool = False
    fp8_weights: bool = False

    packed: bool = False
    """Pack the operands even if their lengths are equal. Keys in a cache or in pages stay there."""
    capacity: int | None = None
    """Keys lie in a cache with so many slots a sequence, and `seqlens_k` says how many are used."""
    page_size: int | None = None
    unused: int | None = None
    """Each sequence's queries are followed by up to so many rows, and `seqlens_q` says how many are used."""
    unowned: tuple[int, int] = (0, 0)
    """Packed rows before the first sequence and after the last."""
    storage: str = "contiguous"
    """Or `by_head` (heads outside rows), `sliced` (from a larger array), `fused` (K and V alternate in one array)."""
    junk: float = np.nan
    """What fills every slot that belongs to no sequence."""
    values_in_keys: bool = False
    splits_q: bool = False
    """MLA's queries come as `q` and `q_rope`."""
    picks: int | None = None
    """Each token lists so many keys, some of them holes."""

    gain: float = 1.0
    """Multiplies the queries."""
    seed: int = 0

    def __repr__(self):
        changed = [field.name for field in fields(self) if repr(getattr(self, field.name)) != repr(field.default)]
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def spec(self):
        return Spec("forward", "", self.dtype, self.kv_dtype or self.dtype, self.dim, self.value_dim or self.dim)

    @property
    def out_dtype(self):
        return "bfloat16" if self.dtype == FP8 else self.dtype

    @property
    def head_sinks(self):
        return None if self.sinks is None else np.resize(np.float32(self.sinks), self.heads)

    @property
    def dropout_seed(self):
        return np.random.default_rng(self.seed).integers(2**64, size=1, dtype=np.uint64)

    def reference(self, sequence, kind=Reference):
        offset = 0 if self.top_left else sequence.offset
        options = (
            self.causal,
            self.window,
            self.scale,
            self.softcap,
            self.head_sinks,
            sequence.slopes,
            offset,
            self.chunk,
        )
        arrays = {name: sequence.part_of(x) for name in ("bias", "mask") if (x := getattr(sequence, name)) is not None}
        if sequence.blocks is not None:
            size, listed = self.block_size or 128, sequence.blocks[min(sequence.index, len(sequence.blocks) - 1)]
            listed = listed[:, np.arange(len(sequence.q)) // size][:, :, np.arange(len(sequence.k)) // size]
            arrays["mask"] = arrays.get("mask", True) & listed
        if self.dropout:
            positions = range(len(sequence.q)), range(len(sequence.k))
            words = dropout.words(int(self.dropout_seed[0]), sequence.index, self.heads, *positions)
            arrays["gains"] = dropout.kept(self.dropout, *words) / (1 - self.dropout)
        return kind(*options, **arrays) if sequence.picks is None else Sparse(*options, picks=sequence.picks)

    def sequences(self):
        rng = np.random.default_rng(self.seed)
        lengths = np.broadcast(np.atleast_1d(self.len_q), np.atleast_1d(self.len_k))
        offsets = itertools.cycle(self.offsets or [None])
        sequences = [self._sequence(rng, len_q, len_k, next(offsets)) for len_q, len_k in lengths]
        bias, mask = self._by_score(rng, len(sequences))
        shared = {"bias": bias, "mask": mask, "blocks": self._blocks(rng, len(sequences))}
        return [replace(sequence, index=i, **shared) for i, sequence in enumerate(sequences)]

    def _blocks(self, rng, batch):
        if self.blocks is None:
            return None
        extents, size = self._extents(batch), self.block_size or 128
        return (
            rng.random([extents[x] if x in self.blocks else 1 for x in "bh"] + [-(-extents[x] // size) for x in "qk"])
            < 0.6
        )

    def _extents(self, batch):
        keys = self.capacity or np.max(self.len_k) + bool(self.page_size)
        keys = keys + -keys % (self.page_size or 1)
        return dict(zip("bhqk", (batch, self.heads, np.max(self.len_q) + (self.unused or 0), keys), strict=True))

    def _by_score(self, rng, batch):
        extents = self._extents(batch)
        bias_shape, mask_shape = (
            [extents[x] if x in (axes or "") else 1 for x in "bhqk"] for axes in (self.bias, self.mask)
        )
        bias = mask = None
        if self.bias is not None:
            bias = (2 * rng.standard_normal(bias_shape)).astype(DTYPES.get(self.bias_dtype or self.dtype, np.float32))
        if self.mask is not None and self.mask_kind == "random":
            mask = rng.random(mask_shape) < 0.7
        elif self.mask is not None:
            first, end = (rng.integers(mask_shape[3] + 1, size=(*mask_shape[:2], 1, 1)) for _ in range(2))
            positions = np.arange(mask_shape[3]) - np.arange(mask_shape[2])[:, None] // 2
            mask = (positions >= first // 2) & (positions < end)
        return bias, mask

    def _sequence(self, rng, len_q, len_k, offset):
        descales = {}

        def normal(name, shape, dtype, gain=1.0):
            values = rng.standard_normal(shape, np.float32)
            if dtype != FP8:
                return (gain * values).astype(DTYPES[dtype])
            descales[name] = np.float32(gain / 32 * rng.uniform(0.7, 1.4, self.kv_heads))
            return (32 * values).astype(DTYPES[FP8])

        kv_dtype, value_dim = self.kv_dtype or self.dtype, self.value_dim or self.dim
        q = normal("q", (len_q, self.heads, self.dim), self.dtype, self.gain)
        k = normal("k", (len_k, self.kv_heads, self.dim), kv_dtype)
        v = k[..., :value_dim] if self.values_in_keys else normal("v", (len_k, self.kv_heads, value_dim), kv_dtype)
        slopes = np.float32(2 ** rng.uniform(-8, -1, self.heads)) if self.alibi else None
        if self.values_in_keys and kv_dtype == FP8:
            descales["v"] = descales["k"]
        return Sequence(q, k, v, slopes, offset, self._picks(rng, len_q, len_k), descales)

    def _picks(self, rng, len_q, len_k):
        if self.picks is None:
            return None
        choices = np.arange(-max(self.picks - len_k, len_k // 16), len_k, dtype=np.int32)
        return np.int32([rng.permutation(choices)[: self.picks] for _ in range(len_q)]).reshape(len_q, self.picks)
