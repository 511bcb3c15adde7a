"""Random combinations of every option."""

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.kernels.case import FP8, Case
from tests.kernels.checker import check


@st.composite
def prefill_options(draw, longest):
    batch, kv_heads, dim = draw(st.integers(1, 3)), draw(st.integers(1, 2)), 8 * draw(st.integers(1, 32))
    length = st.integers(0, longest) | st.integers(longest // 2, longest)
    lengths = st.tuples(*[length] * batch) | length.map(lambda same: (same,) * batch)
    reach = st.none() | st.integers(-1, longest)
    return {
        "len_q": draw(lengths),
        "len_k": draw(lengths),
        "heads": kv_heads * draw(st.integers(1, 3)),
        "kv_heads": kv_heads,
        "dim": dim,
        "value_dim": draw(st.sampled_from([dim, dim, min(dim, 128), 64])),
        "dtype": draw(st.sampled_from(["bfloat16", "float16"])),
        "causal": draw(st.booleans()),
        "window": draw(st.tuples(reach, reach)),
        "scale": draw(st.sampled_from([None, None, 0.3, -0.1])),
        "softcap": draw(st.sampled_from([None, None, 2.0, 30.0])),
        "sinks": draw(st.sampled_from([None, (0.0, 3.0, -2.0)])),
        "alibi": draw(st.booleans()),
        "capacity": draw(st.sampled_from([None, None, longest + 1])),
        "unowned": draw(st.sampled_from([(0, 0), (0, 0), (3, 11)])),
        "storage": draw(st.sampled_from(["contiguous", "by_head", "sliced"])),
        "seed": draw(st.integers(0, 99)),
    }


@st.composite
def serving_options(draw, longest):
    options = draw(prefill_options(longest))
    rows = st.sampled_from([0, 1, 1, 1, 2, 5, 16, longest // 2])
    options |= {
        "len_q": draw(st.tuples(*[rows] * len(options["len_k"]))),
        "heads": options["kv_heads"] * draw(st.sampled_from([1, 2, 3, 4, 8])),
        "capacity": longest + 1,
        "page_size": draw(st.sampled_from([None, 1, 4, 16, 48, 256])),
        "num_splits": draw(st.sampled_from([None, None, 1, 3])),
    }
    if draw(st.integers(0, 3)) == 0:
        dim = draw(st.sampled_from([64, 128, 256]))
        options |= {"dtype": FP8, "dim": dim, "value_dim": dim}
    return options


def explore(options, device):
    """Shrinking is left out: each example is slow, and a failure prints a case that can be pasted into a test."""

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=80 if device.is_gpu else 15,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(options(700 if device.is_gpu else 140))
    def holds(drawn):
        check(Case(**drawn))

    holds()


def test_prefill(device):
    explore(prefill_options, device)


def test_serving(device):
    explore(serving_options, device)
