"""Instructions against their definitions in the PTX manual, worked out here one value at a time."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.interpreter import decode, tensor_map
from tests.interpreter.checks.snippets import evaluate, run
from tests.interpreter.errors import Fault, Unsupported
from tests.interpreter.memory import Memory

LANES = np.arange(32)
quick = settings(derandomize=True, deadline=None, max_examples=15)
words = st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(-40, 40), min_size=32, max_size=32)


def unsigned(value):
    return value % 2**32


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_DEFINITIONS = {
    "div.s32 %r0, %r1, %r2;": lambda a, b: quotient(a, b) if b else -1,
    "rem.s32 %r0, %r1, %r2;": lambda a, b: a - b * quotient(a, b) if b else -1,
    "div.u32 %r0, %r1, %r2;": lambda a, b: unsigned(a) // unsigned(b) if b else -1,
    "mul.hi.s32 %r0, %r1, %r2;": lambda a, b: a * b >> 32,
    "mul.wide.u32 %d0, %r1, %r2; mov.b64 {_, %r0}, %d0;": lambda a, b: unsigned(a) * unsigned(b) >> 32,
    "shl.b32 %r0, %r1, %r2;": lambda a, b: a << min(unsigned(b), 32),
    "shr.s32 %r0, %r1, %r2;": lambda a, b: a >> min(unsigned(b), 32),
    "shr.u32 %r0, %r1, %r2;": lambda a, b: unsigned(a) >> min(unsigned(b), 32),
    "cvt.s32.s8 %r0, %r1;": lambda a, b: (a & 127) - (a & 128),
    "popc.b32 %r0, %r1;": lambda a, b: unsigned(a).bit_count(),
    "setp.lt.u32 %p0, %r1, %r2; selp.b32 %r0, 7, -1, %p0;": lambda a, b: 7 if unsigned(a) < unsigned(b) else -1,
}


@pytest.mark.parametrize("text", INTEGER_DEFINITIONS)
@quick
@given(words, words)
def test_integer_arithmetic(text, a, b):
    expected = [unsigned(INTEGER_DEFINITIONS[text](x, y)) for x, y in zip(a, b, strict=True)]
    assert evaluate(text, a, b).tolist() == expected


@pytest.mark.parametrize(
    ("text", "inputs", "expected"),
    [
        ("max.f32 %r0, %r1, %r2;", (math.nan, 2.0), 2.0),
        ("max.NaN.f32 %r0, %r1, %r2;", (math.nan, 2.0), math.nan),
        ("max.NaN.f32 %r0, %r1, %r1, %r2;", (1.0, 2.0), 2.0),
        (
            ".reg .b64 a, b; mov.b64 a, {%r1, %r2}; mov.b64 b, {%r2, %r1}; sub.f32x2 a, a, b; mov.b64 {%r1, %r0}, a;",
            (1.0, 4.0),
            3.0,
        ),
        ("ex2.approx.ftz.f32 %r0, %r1;", (-130.0,), 0.0),
        ("fma.rn.f32 %r0, %r1, %r1, %r2;", (1 + 2.0**-20, -1.0), 2.0**-19 + 2.0**-40),
        ("setp.ne.f32 %p0, %r1, %r1; selp.f32 %r0, 0f3F800000, 0f00000000, %p0;", (math.nan,), 0.0),
        ("setp.neu.f32 %p0, %r1, %r1; selp.f32 %r0, 0f3F800000, 0f00000000, %p0;", (math.nan,), 1.0),
        ("cvt.rn.bf16x2.f32 %r3, %r1, %r2; and.b32 %r0, %r3, 0xFFFF0000;", (3.0, 5.0), 3.0),
        ("add.f32 %r0, %r9, %r1;", (1.0,), math.nan),  # a register that nothing wrote
        ("ld.shared.f32 %r0, [smem+64];", (), math.nan),
    ],
)
def test_float_arithmetic(text, inputs, expected):
    np.testing.assert_array_equal(evaluate(text, *inputs).view("f4"), np.float32(expected))


def convert(opcode, *sources):
    function, modifiers, _ = decode.find(opcode)
    return function(*modifiers, *sources)


def finite_values(exponent_bits, fraction_bits, count):
    exponent, fraction = np.divmod(np.arange(count), 1 << fraction_bits)
    bias = (1 << exponent_bits - 1) - 1 + fraction_bits
    return np.ldexp(fraction + (exponent > 0) * 2.0**fraction_bits, np.maximum(exponent, 1) - bias).astype("f4")


E4M3, F16, BF16 = finite_values(4, 3, 127), finite_values(5, 10, 0x7C00), finite_values(8, 7, 0x7F80)


def test_narrow_formats_span_their_range():
    assert (E4M3[-1], F16[-1]) == (448, 65504)
    widened = convert("cvt.rn.f16x2.e4m3x2", np.arange(128, dtype="u1").view("u2")).view("f2")
    np.testing.assert_array_equal(widened, [*E4M3, np.nan])
    for kind, values in (("f16", F16), ("bf16", BF16)):
        widened = convert(f"cvt.f32.{kind}", np.arange(len(values) + 1, dtype="u2")).astype("f4")
        np.testing.assert_array_equal(widened, [*values, np.inf])


@pytest.mark.parametrize(
    ("kind", "bits", "values"), [("satfinite.e4m3", 8, E4M3), ("f16", 16, F16), ("bf16", 16, BF16)]
)
def test_narrowing_rounds_to_nearest_even(kind, bits, values):
    def narrow(values):
        return convert(f"cvt.rn.{kind}x2.f32", np.zeros_like(values), values)

    codes, ties = np.arange(len(values)), values[:-1] + np.diff(values) / 2
    np.testing.assert_array_equal(narrow(-values), codes | 1 << bits - 1)
    np.testing.assert_array_equal(narrow(ties), codes[1:] & ~1)
    assert narrow(np.float32([-np.nan])) == (1 << bits - 1) - 1
    np.testing.assert_array_equal(narrow(np.nextafter(ties, np.inf)), codes[1:])


def test_e4m3_saturates_and_keeps_nan():
    text = "cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r2; cvt.u32.u16 %r0, %h0;"
    assert set(evaluate(text, math.nan, -math.inf)) == {0x7FFE}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 2, 31, -1;", LANES ^ 2),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", np.where(LANES < 3, LANES, LANES - 3)),
        ("shfl.sync.idx.b32 %r0, %t, 1, 0x1C1F, -1;", LANES // 4 * 4 + 1),
        ("setp.gt.u32 %p0, %t, 29; vote.sync.ballot.b32 %r0, %p0, -1;", 3 << 30),
        ("setp.eq.u32 %p0, %t, 9; vote.sync.any.pred %p0, %p0, -1; selp.b32 %r0, 7, 0, %p0;", 7),
    ],
)
def test_exchanges_within_a_warp(text, expected):
    np.testing.assert_array_equal(evaluate(text), expected)


def test_stmatrix_gives_each_row_the_words_of_four_lanes():
    text = """
        mad.lo.s32 %r2, %t, 16, smem; mad.lo.s32 %r3, %t, 4, smem;
        stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r2], {%r4, %r1, %r4, %r4};
        ld.shared.b32 %r0, [%r3+128];"""
    np.testing.assert_array_equal(evaluate(text, LANES + 5), LANES + 5)


def test_lanes_leave_a_loop_one_by_one_and_meet_again():
    text = """
        mov.b32 %r2, 0; mov.b32 %r3, 0;
        again: setp.eq.s32 %p0, %r2, %t; @%p0 bra aside; add.s32 %r2, %r2, 1; add.s32 %r3, %r3, %r2; bra again;
        back: shfl.sync.bfly.b32 %r0, %r3, 1, 31, -1; bra done;
        aside: bra back;
        done:"""
    np.testing.assert_array_equal(evaluate(text), np.cumsum(LANES)[LANES ^ 1])


def test_scopes_keep_their_names_apart():
    scope = "{ .reg .b32 x; mov.b32 x, 1; bra over; mov.b32 x, 50; over: add.s32 %r0, %r0, x; }"
    assert set(evaluate(f"mov.b32 %r0, 0; {scope} {scope}")) == {2}


@quick
@given(st.lists(st.tuples(st.sampled_from(["add", "sub"]), *[st.integers(0, 15)] * 3), min_size=40, max_size=80))
def test_batching_keeps_the_order_of_dependent_instructions(program):
    registers = list(range(1, 17))
    text = "".join(f"mov.b32 %r{i}, {value};" for i, value in enumerate(registers))
    for name, target, a, b in program:
        text += f"{name}.s32 %r{target}, %r{a}, %r{b};"
        registers[target] = unsigned(registers[a] + (registers[b] if name == "add" else -registers[b]))
    text += "".join(f"st.global.b32 [%data+{4 * i}], %r{i};" for i in range(16))
    assert run(text)[:16].tolist() == registers


def test_every_unknown_instruction_is_named():
    with pytest.raises(Unsupported, match=r"(?s)PTX line 7: .*add\.sat\.s32.*PTX line 8: .*sin\.approx"):
        run("add.sat.s32 %r0, %t, %t;\n sin.approx.f32 %r0, %t;")


def test_memory_has_gaps_and_reaches_past_4_gib():
    memory = Memory()
    small, huge = memory.allocate(100), memory.allocate(6 << 30)
    memory.view(huge + (5 << 30), 4)[:] = 7
    assert memory.view(huge + (5 << 30) - 1, 2).tolist() == [0, 7]
    for address in (small - 1, small + 99, small + 4096):
        with pytest.raises(Fault, match="outside"):
            memory.view(address, 2)
    memory.free(small)
    with pytest.raises(Fault, match="outside"):
        memory.view(small, 1)


MAP = {"item_bytes": 2, "address": 4096, "dims": (64, 9), "byte_strides": (0,), "box": (64, 8), "swizzle_bytes": 128}


@pytest.mark.parametrize(
    "change",
    [
        {"address": 4104},
        {"dims": (64, 0)},
        {"byte_strides": (136,)},
        {"byte_strides": (-128,)},
        {"byte_strides": (1 << 40,)},
        {"dims": (), "byte_strides": (), "box": ()},
        {"box": (64, 257)},
        {"box": (4, 8)},
        {"box": (128, 8)},
    ],
)
def test_tensor_maps_are_refused_as_the_driver_refuses_them(change):
    assert tensor_map.decode(tensor_map.encode(**MAP)).dims == (64, 9)
    with pytest.raises(tensor_map.Refused):
        tensor_map.encode(**MAP | change)


@quick
@given(st.integers(-2, 3), st.integers(-5, 7))
def test_a_box_is_zero_where_it_is_out_of_bounds(chunk, row):
    memory, array = Memory(), np.arange(1, 241, dtype=np.uint8).reshape(5, 48)
    address = memory.allocate(240)
    memory.view(address, 240)[:] = array.ravel()
    tiles = tensor_map.decode(tensor_map.encode(1, address, (40, 5), (48,), (32, 4), 0))
    box, part, window = tiles.window(memory, (16 * chunk, row))
    part[...] = window
    np.testing.assert_array_equal(box, np.pad(array[:, :40], 64)[64 + row :, 64 + 16 * chunk :][:4, :32])
