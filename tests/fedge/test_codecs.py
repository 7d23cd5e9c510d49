"""Tests of payload round trips, quantization error, compressed size and validation."""

import hashlib
import mmap
import struct

import numpy as np
import pytest

from fedge import aggregate, codecs
from tests.helpers.payloads import build_payload, encode_varint

LOSSY_CODECS = ["entropy", "int8", "int4"]
SHAPES = [(70, 300), (200,), (10,), ()]
parametrize_codecs = pytest.mark.parametrize("codec", codecs.CODECS)


def make_update(seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.laplace(size=shape), np.float32) for shape in SHAPES]


@parametrize_codecs
def test_round_trip_preserves_form_shapes_and_dtypes(codec):
    rng = np.random.default_rng(0)
    state = {name: rng.standard_normal((3, 100)).astype(name) for name in ("float16", "float32", "float64")}
    state |= {"größe": np.array(2**62 + 1), "mask": np.ones(300, bool), "empty": np.zeros((0, 3), np.float32)}
    decoded = codecs.decode(codecs.encode(state, codec))
    expected_schema = [(name, array.dtype, array.shape) for name, array in state.items()]
    assert [(name, array.dtype, array.shape) for name, array in decoded.items()] == expected_schema
    for name in state if codec == "none" else ["größe", "mask"]:
        np.testing.assert_array_equal(decoded[name], state[name])
    assert [array.shape for array in codecs.decode(codecs.encode(tuple(make_update()), codec))] == SHAPES
    assert codecs.decode(codecs.encode(np.float32(3), codec)).shape == ()
    assert codecs.decode(codecs.encode([], codec)) == []


@pytest.mark.parametrize("size", [129, 255, 256, 257, 16383, 16384, 16385, 40_001])
@pytest.mark.parametrize("codec", LOSSY_CODECS)
def test_quantization_error_is_below_one_step(codec, size):
    values = np.random.default_rng(size).standard_normal(2 * size, dtype=np.float32)[::2]
    max_abs = abs(values).max()
    step = {"entropy": 0.1 * np.sqrt(np.mean(values**2)), "int8": max_abs / 127, "int4": max_abs / 7}[codec]
    assert 0 < abs(codecs.decode(codecs.encode(values, codec, 0, step=0.1)) - values).max() <= step * 1.001


@pytest.mark.parametrize("codec", LOSSY_CODECS)
def test_rounding_is_unbiased_and_independent(codec):
    values = np.tile(np.linspace(-1, 1, 256, dtype=np.float32), 2)
    errors = np.stack([codecs.decode(codecs.encode(values, codec, seed)) - values for seed in range(4000)])
    errors = errors[:, errors.std(axis=0, dtype=np.float64) > 0.1 * errors.std()].astype(np.float64)
    z_scores = errors.mean(axis=0) / errors.std(axis=0) * np.sqrt(len(errors))
    assert abs(z_scores.mean()) < 0.2 and 0.85 < z_scores.std() < 1.15
    assert abs(np.corrcoef(errors.T) - np.eye(errors.shape[1])).max() < 0.15


@pytest.mark.parametrize("step", [0.05, 1, 4, 16])
def test_entropy_payload_size_is_near_the_entropy(step):
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    payload = codecs.encode(values, seed=0, step=step)
    counts = np.unique(codecs.decode(payload), return_counts=True)[1]
    assert len(payload) < 1.08 * -(counts * np.log2(counts / values.size)).sum() / 8


def test_seeded_payload_is_independent_of_simd_level_and_threads():
    values = ((np.arange(300_000) * 7919 % 10007 - 5003) / 64).astype(np.float32)
    try:
        for thread_count, simd_level in enumerate(aggregate.simd_levels(), 1):
            aggregate.set_simd_level(simd_level)
            aggregate.set_threads(thread_count)
            payloads = b"".join(codecs.encode(values, codec, 2**64 - 1) for codec in [*LOSSY_CODECS, "none"])
            assert hashlib.sha256(payloads).hexdigest()[:16] == "dd4f08e2154ef63e"
    finally:
        aggregate.set_simd_level(aggregate.simd_levels()[0])
        aggregate.set_threads(0)
    assert codecs.encode(values) != codecs.encode(values)


@pytest.mark.parametrize("codec", LOSSY_CODECS)
def test_exact_and_tiny_tensors_skip_quantization(codec):
    tensors = make_update()
    by_index = codecs.decode(codecs.encode(tensors, codec, exact=[1]))
    by_name = codecs.decode(codecs.encode(dict(zip("abcd", tensors, strict=True)), codec, exact={"b"}))
    for decoded in (by_index, by_name.values()):
        assert list(map(np.array_equal, decoded, tensors)) == [False, True, True, True]


@parametrize_codecs
@pytest.mark.parametrize("scale", [0, 1e-44, 1e-30, 1e30, np.finfo(np.float32).max])
def test_extreme_magnitudes_round_trip(codec, scale):
    values = (np.linspace(-1, 1, 5000) * scale).astype(np.float32)
    payload = codecs.encode([values], codec, 0, step=0.1)
    decoded = codecs.decode(payload)[0].astype(np.float64)
    assert abs(decoded - values).max() <= max(0.15 * scale, np.finfo(np.float32).tiny if scale else 0)
    assert codecs.inspect(payload, [values.shape]).norms == pytest.approx(
        [np.linalg.norm(decoded)], rel=1e-12, abs=0
    )


@pytest.mark.parametrize("codec", LOSSY_CODECS)
def test_float16_never_rounds_up_to_infinity(codec):
    values = np.linspace(0, 65504, 500).astype(np.float16)
    assert np.isfinite(codecs.decode(codecs.encode(values, codec, 0))).all()


@parametrize_codecs
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_encode_rejects_non_finite_values(codec, non_finite):
    for index, position in [(0, 0), (0, -1), (1, 77), (2, 3)]:
        tensors = make_update()
        tensors[index].flat[position] = non_finite
        with pytest.raises(ValueError, match="not finite"):
            codecs.encode(tensors, codec)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"codec": "zip"}, "no codec"),
        ({"seed": 2**64}, "seed"),
        ({"step": 0}, "step"),
        ({"exact": [4]}, "no such"),
    ],
)
def test_encode_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        codecs.encode(make_update(), **arguments)


@parametrize_codecs
def test_inspect_reads_a_mapped_file_at_any_offset(codec, tmp_path):
    payload = codecs.encode(make_update(), codec)
    (tmp_path / "journal").write_bytes(b"abc" + payload)
    with (tmp_path / "journal").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped_file:
        summary = codecs.inspect(memoryview(mapped_file)[3:], SHAPES)
    assert summary.codec == codec
    expected = [np.linalg.norm(tensor.astype(np.float64)) for tensor in codecs.decode(payload)]
    np.testing.assert_allclose(summary.norms, expected, rtol=1e-12)


@parametrize_codecs
def test_every_truncation_and_corrupted_byte_is_rejected(codec):
    payload = codecs.encode(make_update()[1:], codec)
    corrupted_payloads = [payload[:end] for end in range(len(payload))] + [payload + b"\0"]
    corrupted_payloads += [
        payload[:i] + bytes([payload[i] ^ 1 << i % 8]) + payload[i + 1 :] for i in range(len(payload))
    ]
    readers = [
        codecs.decode,
        aggregate.StreamingMean().add,
        lambda candidate: codecs.inspect(candidate, SHAPES[1:]),
    ]
    readers += [
        lambda candidate, rule=rule: aggregate.apply(rule, [payload, payload, candidate], f=0)
        for rule in aggregate.RULES
    ]
    for candidate in corrupted_payloads:
        for read in readers:
            with pytest.raises(ValueError):
                read(candidate)


def test_documented_block_formats_decode():
    payload = build_payload(1, [3], b"\x01", struct.pack("<f3b", 0.5, 1, -2, 127))
    assert codecs.decode(payload)[0].tolist() == [0.5, -1, 63.5]
    payload = build_payload(2, [3], b"\x01", struct.pack("<f2B", 2, 0x71, 0x0E))
    assert codecs.decode(payload)[0].tolist() == [2, -4, 14]


def build_bitmap_payload(mask, sparse_list=b"", step=1.0, code=60):
    """Build an entropy payload of three values with the bitmap `mask`. The second sign is negative."""
    body = bytes([1, code, *[8] * 8, int(f"{mask:08b}"[::-1], 2), *[0] * 7, 0b10]) + sparse_list
    return build_payload(3, [3], b"\x01" + struct.pack("<f", step) + encode_varint(len(body) + 4), body)


# The bytes are the count of non-zeros, a table with a one-bit code for magnitude octave 1 and distance
# octave 1, three cursor offsets, and the bits of the value 3 at index 1.
LIST_WITH_3_AT_INDEX_1 = bytes([1, 2, 0x20, 0x10, 0, 0, 0, 0b1000])


def test_documented_bitmap_and_list_decode():
    assert codecs.decode(build_bitmap_payload(0b101, LIST_WITH_3_AT_INDEX_1, 0.5))[0].tolist() == [
        0.5,
        1.5,
        -0.5,
    ]


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (build_payload(0, [3], b"\0", struct.pack("<3f", 1, np.nan, 1)), "not finite"),
        (build_payload(0, [3], b"\0", struct.pack("<3d", 1, 1e39, 1), dtype=1), "not finite"),
        (build_payload(1, [3], b"\x01", struct.pack("<f3b", np.nan, 1, 1, 1)), "not finite"),
        (build_payload(1, [3], b"\x01", struct.pack("<f3b", 1e37, 1, 1, 127)), "not finite"),
        (build_payload(3, [3], b"\x01" + struct.pack("<f", np.inf) + b"\x04", b""), "not finite"),
        (build_payload(3, [3], b"\x01" + struct.pack("<f", 1) + b"\x08", b"\0\xff\xff\x03"), "too many"),
        (build_bitmap_payload(0b011, LIST_WITH_3_AT_INDEX_1), "twice"),
        (build_bitmap_payload(0b1001), "wrong length"),
        (build_bitmap_payload(0b101, code=0), "wrong length"),
        (build_bitmap_payload(0b101, code=64), "unknown"),
        (build_bitmap_payload(0b101, step=-3e38), "not finite"),
        (build_payload(0, [2**40, 2**40], b"\0", b""), "too large"),
        (build_payload(0, [0, 2**62], b"\0", b""), "too large"),
        (build_payload(3, [2**31], b"\x01" + struct.pack("<f", 1), b""), "truncated"),
        (codecs.encode([np.zeros((3, 1))]), "shape"),
        (codecs.encode([np.zeros(3)] * 2), "expected 1 tensors"),
        (codecs.encode({"w": np.zeros(3)}), "expected a list"),
        (codecs.encode([np.zeros(3, int)]), "integers"),
        (b"fU\x02" + bytes(20), "version 2"),
        (b"PK\x03\x04", "not a fedge payload"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inspect_reports_why_a_payload_is_invalid(payload, message):
    with pytest.raises(ValueError, match=message):
        codecs.inspect(payload, [(3,)])
