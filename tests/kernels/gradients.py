"""Runs a case through `attention_backward` and holds the gradients to the accuracy rule."""

from dataclasses import dataclass

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.commands.reference import Reference, allowed_error, round_to, ulp
from tests.kernels.arrays import _rows, allocate, lay_out, numbers_at
from tests.kernels.case import DTYPES
from tests.kernels.checker import ROWS_PER_VERDICT
from tests.kernels.mirror import Mirror, same_bytes

GRADIENTS = ("dq", "dk", "dv", "dsinks")


@dataclass
class Problem:
    """A case laid out for the backward pass. `out` and `lse` are the reference's, and every gap holds junk."""

    case: object
    sequences: list
    references: list
    incoming: list
    """For each sequence, `dout` and `dlse`."""
    arguments: dict
    queries: list
    keys: list

    @classmethod
    def of(cls, case, sequences=None, *, dlse=False, kinds=None):
        sequences = sequences or case.sequences()
        arguments, _ = lay_out(case, sequences)
        queries, keys = (rows.places for rows in _rows(case, sequences))
        for name in ("return_lse", "num_splits", "batch_invariant", "fp8_weights"):
            del arguments[name]
        out, lse, rng = arguments["out"], arguments["lse"], np.random.default_rng(case.seed + 1)
        arguments["dout"] = allocate(out.shape, out.dtype, case.junk, case.storage)
        arguments["dlse"] = allocate(lse.shape, lse.dtype) if dlse else None
        references, incoming = [], []
        for sequence, rows, kind in zip(sequences, queries, kinds or [Reference] * len(sequences), strict=True):
            references.append(case.reference(sequence, kind))
            numbers = numbers_at(rows)
            exact, lse[numbers] = references[-1].attend(sequence.q, sequence.k, sequence.v)
            out[rows] = exact.astype(out.dtype)
            dout = arguments["dout"][rows] = rng.standard_normal(exact.shape).astype(out.dtype)
            incoming.append((dout, np.float32(rng.standard_normal(lse[numbers].shape)) * dlse))
            if dlse:
                arguments["dlse"][numbers] = incoming[-1][1]
        return cls(case, sequences, references, incoming, arguments, queries, keys)

    def run(self, **overrides):
        """The gradients, written over NaN, with a workspace of the least size that is full of junk."""
        arguments, mirror = self.arguments | overrides, Mirror()
        written = {
            f"d{name}": allocate(arguments[name].shape, DTYPES[self.case.dtype], storage=storage)
            for name, storage in zip("qkv", [self.case.storage.replace("fused", "sliced")] * 3, strict=True)
            if f"d{name}" not in overrides
        }
        if arguments["sinks"] is not None:
            written["dsinks"] = allocate(arguments["sinks"].shape, arguments["sinks"].dtype)
        if arguments["bias"] is not None and not self.case.softcap:
            written["dbias"] = allocate(arguments["bias"].shape, arguments["bias"].dtype)
        placed = mirror.place_all({name: value for name, value in arguments.items() if name not in ("out", "lse")})
        for name in ("out", "lse"):
            placed[name] = mirror.place(array, name) if isinstance(array := arguments[name], np.ndarray) else array
        placed |= {name: mirror.place(array, name, writable=True) for name, array in written.items()}
        workspace = allocate((fmha.plan_backward(**placed).workspace_bytes,), np.uint8, 0xFF)
        fmha.attention_backward(**placed, workspace=mirror.place(workspace, "workspace", writable=True))
        mirror.settle()
        return written

    def verify(self, gradients, *, plain_dtype=None, with_slack=False):
        """`with_slack` holds the gradients to the documented bound. Without, it is stricter, and few keys may miss."""
        case, dtype = self.case, self.case.dtype
        unowned = {name: gradients[name].astype(np.float32) for name in GRADIENTS[:3]}
        dsinks = np.zeros((3, case.heads))
        dbias = np.zeros((3, *gradients["dbias"].shape)) if "dbias" in gradients else None
        for index, (sequence, reference) in enumerate(zip(self.sequences, self.references, strict=True)):
            dout, dlse = self.incoming[index]
            operands = dout, sequence.q, sequence.k, sequence.v, dlse
            exact, plain = (reference.gradients(*operands, dtype=each) for each in ("float64", plain_dtype or dtype))
            slack = _slack(reference, sequence, dout, dtype) if with_slack else [0 * each for each in exact]
            dsinks += exact[3], plain[3], slack[3]
            if dbias is not None:
                for total, each in zip(dbias, (exact, plain, slack), strict=True):
                    own = sequence.part_of(total)
                    own += each[4].sum(tuple(i for i in range(3) if own.shape[i] == 1), keepdims=True)
            places = self.queries[index], self.keys[index], self.keys[index]
            for name, place, *bounds in zip(GRADIENTS, places, exact, plain, slack, strict=False):
                _compare(unowned[name][place], *bounds, dtype, f"{name} of sequence {index} of {case}")
                unowned[name][place] = 0
        for name, rest in unowned.items():
            assert not rest.any(), f"{name} of {case} is not zero outside the sequences"
        if "dsinks" in gradients:
            _compare(gradients["dsinks"].astype(np.float32), *dsinks, dtype, f"dsinks of {case}")
        if dbias is not None:
            _compare(gradients["dbias"].astype(np.float32), *dbias, dtype, f"dbias of {case}")

    def check(self, **overrides):
        gradients = self.run(**overrides)
        self.verify(gradients)
        return gradients


def check(case, *, dlse=False, **overrides):
    return Problem.of(case, dlse=dlse).check(**overrides)


def same_bits(a, b):
    return a.keys() == b.keys() and all(same_bytes(a[name], b[name]) for name in a)


def _slack(reference, sequence, dout, dtype):
    """How far each gradient moves if rounding `out` moves each row's dO . O as far as it can."""
    q, k, v = (x.astype(np.float64) for x in (sequence.q, sequence.k, sequence.v))
    drift = (np.abs(dout.astype(np.float64)) * ulp(reference.attend(q, k, v)[0], dtype) / 2).sum(-1)
    dq, _, _, dsinks, dbias = reference.gradients(np.zeros(dout.shape), q, k, v, drift.T)
    scale = q.shape[2] ** -0.5 if reference.scale is None else abs(reference.scale)
    pulls = np.broadcast_to((scale * drift * np.abs(q).max(-1))[..., None], dout.shape)
    dk = reference.gradients(pulls, q, k, v)[2][..., :1]
    return np.abs(dq), dk, 0 * v, np.abs(dsinks), np.abs(dbias)


def _compare(found, exact, plain, slack, dtype, where):
    """Where the gradient cancels to nothing, float32 sums of terms of order one are allowed their own rounding."""
    bad = np.argwhere(~np.isfinite(found))
    assert not len(bad), f"{where}: NaN or Inf at {len(bad)} places, from {bad[:4].tolist()}"
    for part in np.array_split(np.arange(len(exact)), max(len(exact) // ROWS_PER_VERDICT, 1)):
        errors = np.abs(found[part] - exact[part]) - slack[part].max(initial=0)
        allowed = allowed_error(exact[part], round_to(plain[part], dtype), dtype, times=3) + 2e-5 * plain[part].any()
        if errors.max(initial=0) > allowed:
            row, *rest = np.unravel_index(errors.argmax(), errors.shape)
            pytest.fail(
                f"{where}: error {errors.max():.3g} at {np.array([part[row], *rest]).tolist()}, where {allowed:.3g} "
                f"is allowed; {np.mean(errors > allowed):.1%} of the rows nearby are as bad"
            )
