"""The variants that tests run: their packs, and each again in NumPy."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fmha_runtime.api import cache
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import TARGETS

ROOT = Path(__file__).parents[3]
PACK = ROOT / "build" / "variants"


def build_pack(target="sm_90a"):
    """Needs no DSL if the pack is up to date, so it may have been built on another machine."""
    pack, family = PACK if target == "sm_90a" else PACK.with_name(f"variants-{target}"), TARGETS[target].family
    for folder in (ROOT / "examples" / "variants", Path(__file__).parent):
        tables = (folder / "kernels.toml").read_text()
        with tempfile.NamedTemporaryFile("w", suffix=".toml", dir=folder) as file:
            file.write(tables.replace("[[kernels]]", f"[[kernels]]\narch = '{target}'\nfamily = '{family}'"))
            file.flush()
            command = [sys.executable, "-m", "fmha_runtime", "build", file.name, "--out", pack]
            subprocess.run(command, cwd=ROOT, check=True)
    return pack


@contextmanager
def installed(pack):
    def forget():
        catalog.installed.cache_clear()
        cache.forget()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FMHA_AOT_PATH", str(pack))
            forget()
            yield
    finally:
        forget()


@dataclass(frozen=True)
class Grid:
    """Indices that broadcast to (head, query, key)."""

    batch: int
    head: np.ndarray
    query: np.ndarray
    key: np.ndarray
    diagonal: np.ndarray


def _hide(scores, visible):
    return np.where(visible, scores, -np.inf)


def bias(rng, batch, heads, len_q, len_k):
    table = (2 * rng.standard_normal((batch, heads, len_q, len_k))).astype(ml_dtypes.bfloat16)
    return (table,), lambda scores, at: scores + table[at.batch, at.head, at.query, at.key].astype(float)


def prefix_lm(rng, batch, heads, len_q, len_k):
    prefixes = rng.integers(len_k, size=batch, dtype=np.int32)
    return (prefixes,), lambda scores, at: _hide(scores, (at.key < prefixes[at.batch]) | (at.key <= at.diagonal))


def document(rng, batch, heads, len_q, len_k):
    starts = np.sort(rng.integers(len_k, size=(batch, 6), dtype=np.int32))
    starts[:, 0], starts[:, -1] = 0, len_k
    ids = np.int32([np.searchsorted(row, np.arange(len_k), "right") - 1 for row in starts])
    return (ids, starts), lambda scores, at: _hide(scores, ids[at.batch, at.query] == ids[at.batch, at.key])


def chunked(rng, batch, heads, len_q, len_k):
    def change(scores, at):
        return _hide(scores, (at.diagonal // 150 == at.key // 150) & (at.key <= at.diagonal))

    return (np.int32([150]),), change


def dilated(rng, batch, heads, len_q, len_k):
    return (), lambda scores, at: _hide(scores, (at.diagonal - at.key) % (at.head + 1) == 0)


def everything(rng, batch, heads, len_q, len_k):
    table = rng.standard_normal((max(batch, heads), len_k), np.float32)
    allowed, buckets = rng.random((batch, len_k)) < 0.8, rng.integers(-6, 9, size=50, dtype=np.int16)
    gains = rng.uniform(0.5, 1.5, 2 * len_q).astype(np.float16)[::2]

    def change(scores, at):
        distance = at.diagonal - at.key
        bucket = np.clip(buckets[np.minimum(abs(distance), 49)] + 3, 0, len_k - 1)
        shift = table[at.head, bucket] + table[at.batch, at.key] + (distance // 7 % -3) / 4
        soft = np.logaddexp(0, np.minimum(scores, 20)) * gains[at.query] + 2 * np.tanh(scores / 2)
        soft -= scores / (2 + scores**2)
        scores = np.where((at.key % 2 == 0) | (at.query % 2 == 1), soft, np.maximum(-scores, -1)) + shift
        near = (at.key >= at.query - 140 - at.head) & (at.key < at.query + 200)
        return _hide(scores, near & (allowed[at.batch, at.key] != (at.key == at.query)))

    return (table, allowed, buckets, gains), change
