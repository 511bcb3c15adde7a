"""Seeded mixtures of every layout and option against float64: thousands on a GPU, and a few in the interpreter.

A failure prints a case that can be pasted into another test.
"""

import random

import pytest

from tests.kernels.case import FP8, Case
from tests.kernels.checker import check
from tests.kernels.gradients import Problem

pytestmark = pytest.mark.any_card

BATCHES, ON_GPU, IN_INTERPRETER = 20, 100, 1
"""The tests of each pass, and the cases in each."""


def length(rng, longest):
    near_a_tile = rng.choice([64, 128, 192, 256]) + rng.randint(-1, 1)
    return min(rng.choice([0, 1, 2, near_a_tile, *(rng.randint(1, longest) for _ in range(4))]), longest)


def lengths(rng, batch, longest):
    return (length(rng, longest),) * batch if rng.random() < 0.3 else tuple(length(rng, longest) for _ in range(batch))


def for_both_passes(rng, longest):
    batch, kv_heads, dim = rng.choice([1, 1, 2, 3, 4]), rng.choice([1, 1, 2, 3]), 8 * rng.randint(1, 32)
    group = rng.choice([1, 1, 2, 3, 4, 7] if longest > 200 else [1, 2, 3])
    reaches = [None, None, -1, 0, rng.randint(0, longest)]
    hints = [None, 0, 1, rng.randint(1, longest), 10**6]
    return {
        "len_q": lengths(rng, batch, longest),
        "len_k": lengths(rng, batch, longest),
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "dim": dim,
        "value_dim": rng.choice([dim, dim, min(dim, 128), 64]),
        "dtype": rng.choice(["bfloat16", "float16"]),
        "causal": rng.random() < 0.5,
        "window": (rng.choice(reaches), rng.choice(reaches)),
        "scale": rng.choice([None, None, None, 0.2, -0.1]),
        "softcap": rng.choice([None, None, None, 2.0, 30.0]),
        "sinks": rng.choice([None, None, (0.0, 3.0, -2.0)]),
        "alibi": rng.random() < 0.25,
        "offsets": rng.choice([None, None, None, (0,), tuple(rng.randint(-20, longest) for _ in range(batch))]),
        "hints": rng.choice([None, (rng.choice(hints), rng.choice(hints))]),
        "packed": rng.random() < 0.2,
        "capacity": rng.choice([None, None, longest + 1]),
        "unowned": rng.choice([(0, 0), (0, 0), (3, 11)]),
        "storage": rng.choice(["contiguous", "by_head", "sliced"]),
        "seed": rng.randrange(100),
    }


def for_serving(rng, longest, arch):
    options = for_both_passes(rng, longest)
    batch, longest = rng.choice([1, 2, 5, 35] if longest > 200 else [1, 2, 3]), rng.choice([1, 1, 4]) * longest
    longest = longest if batch < 35 else 300
    options |= {
        "len_q": tuple(rng.choice([0, 1, 1, 1, 1, 2, 5, 16, 33, 150]) for _ in range(batch)),
        "len_k": lengths(rng, batch, longest),
        "heads": options["kv_heads"] * rng.choice([1, 2, 3, 4, 8, *([13, 71] if longest > 560 and batch < 3 else [])]),
        "capacity": rng.choice([None, longest + 1, longest + 1]),
        "page_size": rng.choice([None, None, 1, 3, 16, 16, 48, 256]),
        "num_splits": rng.choice([None, None, None, 1, 3]),
        "batch_invariant": rng.random() < 0.2,
    }
    if rng.random() < 0.3 and arch in ("sm_90a", "sm_100f"):
        dim = rng.choice([48, 64, 128, 256])
        options |= {
            "kv_dtype" if arch == "sm_90a" and rng.random() < 0.5 else "dtype": FP8,
            "dim": dim,
            "value_dim": dim,
        }
    return options


def with_further_options(rng, longest, arch):
    """Dense, as a bias and a mask need."""
    options = for_both_passes(rng, longest)
    batch, shapes = len(options["len_q"]), [None, None, "bhqk", "hqk", "bqk", "qk", "bk", "k", "bhq"]
    options |= {
        "len_q": (max(length(rng, longest), 1),) * batch,
        "len_k": options["len_k"] if options["capacity"] else max(length(rng, longest), 1),
        "packed": False,
        "unowned": (0, 0),
        "bias": rng.choice(shapes),
        "bias_dtype": rng.choice([None, None, "float32"]),
        "mask": rng.choice(shapes),
        "mask_kind": rng.choice(["random", "ranges"]),
        "dropout": rng.choice([0.0, 0.0, 0.1, 0.6]),
        "chunk": rng.choice([None, None, None, rng.randint(1, longest)]),
        "top_left": options["offsets"] is None and rng.random() < 0.3,
        "unused": rng.choice([None, None, None, 3, 70]),
    }
    if rng.random() < 0.1 and arch == "sm_90a":
        options |= {"dim": 8 * rng.randint(33, 64), "value_dim": rng.choice([64, 320, 512])}
    return options


def draws(device, batch):
    """A generator for each case, and the longest sequence that there is time for."""
    count, longest = (ON_GPU, 500) if device.is_gpu else (IN_INTERPRETER, 140)
    return [(random.Random(batch * ON_GPU + index), longest) for index in range(count)]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_forward(device, arch, batch):
    for rng, longest in draws(device, batch):
        options = for_serving(rng, longest, arch) if batch % 2 else for_both_passes(rng, longest)
        check(Case(**options))


@pytest.mark.ampere
@pytest.mark.parametrize("batch", range(BATCHES, BATCHES + BATCHES // 2))
def test_backward(device, batch):
    for rng, longest in draws(device, batch):
        problem = Problem.of(Case(**for_both_passes(rng, min(longest, 300))), dlse=rng.random() < 0.5)
        problem.verify(problem.run(deterministic=rng.random() < 0.5), with_slack=True)


@pytest.mark.ampere
@pytest.mark.parametrize("batch", range(2 * BATCHES, 2 * BATCHES + BATCHES // 2))
def test_biases_masks_and_dropout(device, arch, batch):
    for rng, longest in draws(device, batch):
        case = Case(**with_further_options(rng, min(longest, 300), arch))
        if batch % 2:
            check(case)
        else:
            problem = Problem.of(case, dlse=rng.random() < 0.5)
            problem.verify(problem.run(deterministic=rng.random() < 0.5), with_slack=True)


@pytest.mark.ampere
def test_the_bound_on_gradients_holds_where_they_nearly_cancel(device):
    for seed in range(300 if device.is_gpu else 10):
        problem = Problem.of(Case(1, 2, heads=1, seed=seed))
        problem.verify(problem.run(), with_slack=True)
