"""Tests of the kernels that rules choose by update count, codec and structure, against numpy in float64."""

import zlib
from collections import OrderedDict

import numpy as np
import pytest

from fedge import aggregate, codecs
from tests.helpers import reference_rules as reference

KINDS = ["noise", "scales", "attackers", "ties", "similar", "sparse"]


def make_rows(kind, n, size):
    """Return `n` float32 rows of `size` values, with the distribution named `kind`."""
    rng = np.random.default_rng([n, size])
    noise = rng.standard_normal((n, size))
    rows = {
        "noise": noise,
        "scales": noise * 10.0 ** rng.integers(-30, 30, (n, 1)),
        "attackers": noise * np.where(np.arange(n) % 11 == 5, 1e36, 1e-3)[:, None],
        "ties": np.round(noise),
        "similar": 100 * noise[0] + 1e-4 * noise,
        "sparse": noise * (abs(noise) > 1.2),
    }[kind]
    return rows.astype(np.float32)


def encode_rows(rows, codec="int8"):
    """Return a payload for each of `rows`, and their decoded values as float64."""
    payloads = [codecs.encode(row, codec, seed) for seed, row in enumerate(rows)]
    return payloads, np.array([codecs.decode(payload) for payload in payloads], np.float64)


@pytest.mark.parametrize("kind", KINDS)
def test_order_statistics_are_exact(kind, simd_level):
    for n in (17, 33, 39, 40, 97, 249, 256, 700):
        rows = make_rows(kind, n, 131 + n % 150)
        for updates, values in [(rows, rows.astype(np.float64)), encode_rows(rows)]:
            values.sort(axis=0)
            middle = (values[(n - 1) // 2] + values[n // 2]) / 2
            np.testing.assert_array_equal(aggregate.median(updates), middle.astype(np.float32))
            for f in {0, 3, 4, 8, 15, 16, n // 10, n // 2 - 2} & set(range(n // 2)):
                kept = values[f : n - f]
                tolerance = 6e-8 * abs(kept.mean(axis=0)) + 1e-13 * abs(kept).max(axis=0)
                assert (abs(aggregate.trimmed_mean(updates, f) - kept.mean(axis=0)) <= tolerance).all(), (
                    n,
                    f,
                )


def test_median_of_more_updates_than_16_bit_ranks():
    for n in (32_759, 32_761):
        rows = make_rows("noise", n, 3)
        np.testing.assert_array_equal(aggregate.median(rows), np.median(rows, axis=0))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("f", [2, 20, 64])
def test_trimmed_non_finite_value_is_rejected(value, f, simd_level):
    rows = make_rows("noise", 130, 70)
    rows[129, 69] = value
    for call in (aggregate.trimmed_mean, lambda rows, f: aggregate.krum(rows, f // 2)):
        with pytest.raises(ValueError, match="update 129"):
            call(rows, f)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "size", "codec"), [(9, 1300, "int8"), (37, 513, "int4"), (131, 290, "none")])
def test_krum_and_mixing_choose_like_float64(kind, n, size, codec):
    payloads, values = encode_rows(make_rows(kind, n, size), codec)
    f = n // 4
    scores = np.sort(reference.compute_squared_distances(values))[:, : n - f - 1].sum(axis=1)
    mixed = reference.mix_neighbors(values, f)
    expected = np.sort(mixed, axis=0)[f:-f].mean(axis=0)
    try:
        for level in aggregate.simd_levels():
            aggregate.set_simd_level(level)
            for m in (1, n // 2, n - f):
                left_out = aggregate.apply("multi_krum", payloads, f=f, m=m).left_out
                assert len(left_out) == n - m
                # Scores this close differ only by the order of their float64 additions.
                assert np.delete(scores, left_out).max() <= scores[left_out].min() * (1 + 1e-14)
            result = aggregate.trimmed_mean(payloads, f, mix=f)
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6 * abs(expected).max())
    finally:
        aggregate.set_simd_level(aggregate.simd_levels()[0])


@pytest.mark.parametrize("n", [3, 23])
def test_mean_of_int8_payloads_at_ragged_sizes(n, simd_level):
    for size in (129, 255, 287, 319, 320, 321, 353, 1000):
        payloads, values = encode_rows(make_rows("noise", n, size))
        expected = np.average(values, axis=0, weights=range(1, n + 1))
        np.testing.assert_allclose(aggregate.weighted_mean(payloads, range(1, n + 1)), expected, atol=4e-7)


@pytest.mark.parametrize("n", [10, 141])
def test_mean_of_int8_payloads_with_extreme_scales_and_weights(n, simd_level):
    rng = np.random.default_rng(n)
    scales = np.repeat(10.0 ** rng.integers(-15, 30, (n, 4)), 256, axis=1)[:, :1000]
    payloads, values = encode_rows((make_rows("sparse", n, 1000) * scales).astype(np.float32))
    weights = 10.0 ** rng.integers(-8, 8, n)
    error = aggregate.weighted_mean(payloads, weights) - np.average(values, axis=0, weights=weights)
    assert (abs(error) <= 4e-7 * np.average(abs(values), axis=0, weights=weights)).all()


@pytest.mark.parametrize("rule", ["mean", "median", "krum"])
@pytest.mark.parametrize("codec", ["int8", "int4", "none"])
def test_equal_corruption_of_several_payloads_is_detected(rule, codec):
    payloads, _ = encode_rows(make_rows("noise", 24, 17_500), codec)
    for corrupted_rows in ([3, 4], [3, 13], [3, 7, 14, 23], range(3, 24)):
        for index in (30, 5000, -200, -1):
            updates = [bytearray(payload) for payload in payloads]
            for row in corrupted_rows:
                updates[row][index] ^= 1
            with pytest.raises(ValueError, match=r"update 3.*checksum"):
                aggregate.apply(rule, updates, f=1)


@pytest.mark.parametrize("rule", ["mean", "median", "krum"])
@pytest.mark.parametrize("scale", [-1, np.nan, -np.nan, np.inf, 1e37])
@pytest.mark.parametrize("block", [0, 2])
def test_invalid_scale_with_a_valid_checksum_is_rejected(rule, scale, block):
    payloads, _ = encode_rows(make_rows("noise", 9, 600))
    header, body = payloads[7][:-616], bytearray(payloads[7][-616:-4])
    body[260 * block : 260 * block + 4] = np.float32(scale).tobytes()
    payloads[7] = header + body + zlib.crc32(body).to_bytes(4, "little")
    with pytest.raises(ValueError, match=r"update 7.*(NaN|finite)"):
        aggregate.apply(rule, payloads, f=1)


@pytest.mark.parametrize("rule", ["geometric_median", "decorrelated_mean"])
@pytest.mark.parametrize("kind", ["noise", "attackers", "similar"])
@pytest.mark.parametrize("has_copies", [False, True])
def test_int8_payloads_are_weighted_like_their_values(rule, kind, has_copies):
    payloads, values = encode_rows(make_rows(kind, 21, 700))
    indices = np.arange(21) // 3 if has_copies else np.arange(21)
    result = aggregate.apply(rule, [payloads[index] for index in indices], f=4).result
    expected = aggregate.apply(rule, values[indices], f=4).result
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6 * abs(expected).max())


def test_torch_tensors_of_every_layout_are_read_correctly():
    torch = pytest.importorskip("torch")
    rows = torch.from_numpy(make_rows("ties", 7, 24))
    updates = [
        {
            "weight": row[4:16].view(3, 4),
            "half": row.bfloat16(),
            "count": torch.tensor(index),
            "scalar": row[0],
            "empty": row[:0],
        }
        for index, row in enumerate(rows)
    ]
    updates[1]["weight"] = updates[1]["weight"].T.contiguous().T
    updates[2]["weight"] = torch.nn.Parameter(updates[2]["weight"])
    updates[3]["weight"] = updates[3]["weight"].repeat_interleave(2, dim=0)[::2]
    result = aggregate.median(updates)
    for name, tensor in result.items():
        expected = torch.stack([update[name].detach() for update in updates]).median(dim=0).values
        assert tensor.dtype == expected.dtype and torch.equal(tensor, expected), name
    with pytest.raises(ValueError, match="update 1"):
        aggregate.median([updates[0], updates[0] | {"weight": rows[0, :12].view(4, 3)}])
    # These tensors' memory does not hold their values.
    for invalid in (torch.ones(1, device="meta"), torch.ones(1).to_sparse()):
        with pytest.raises((RuntimeError, TypeError)):
            aggregate.median([torch.ones(1), invalid])


def test_lazily_negated_torch_tensors_keep_their_sign():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    for tensor, expected in [
        (negated, [-2, -4]),
        (negated[0], -2),
        (negated[0].reshape(1), [-2]),
        (negated.as_strided((3,), (1,)), [-2, -3, -4]),
    ]:
        assert aggregate.median([tensor] * 3).tolist() == expected
        assert aggregate.median([torch.zeros(tensor.shape), tensor, tensor]).tolist() == expected


@pytest.mark.parametrize("rule", ["mean", "median", "krum"])
def test_corruption_is_detected_anywhere_in_a_payload(rule):
    payloads, _ = encode_rows(make_rows("noise", 9, 40_000))
    for index in (8, 20, 9000, 20_000, -1):
        corrupted = bytearray(payloads[7])
        corrupted[index] ^= 4
        for mix in (None, 1):
            with pytest.raises(ValueError, match="update 7"):
                aggregate.apply(rule, [*payloads[:7], corrupted, payloads[8]], f=1, mix=mix)


@pytest.mark.parametrize("rule", ["mean", "median", "krum"])
def test_state_dicts_may_differ_in_order_type_and_layout(rule):
    rows = make_rows("ties", 8, 400)
    updates = [{"a": row[:200].reshape(10, 20), "b": row[200:].reshape(10, 20)} for row in rows]
    updates[1] = dict(reversed(updates[1].items()))
    updates[2] = OrderedDict(updates[2])
    updates[2].move_to_end("a")
    updates[3]["b"] = np.asfortranarray(updates[3]["b"])
    updates[4]["b"] = updates[4]["b"].astype(">f4")
    updates[5]["a"] = updates[5]["a"].astype(np.int32)
    result = aggregate.apply(rule, updates, f=1).result
    expected = reference.apply_rule(rule, rows, 1)
    np.testing.assert_allclose(np.concatenate([result["a"], result["b"]], axis=None), expected, atol=1e-7)
    a, b = updates[7].values()
    for invalid in ({"a": a}, {"a": a, "c": b}, {"a": a, "b": b.reshape(20, 10)}, {"a": a, "b": b, "c": b}):
        for convert in (dict, lambda update: codecs.encode(update, "int8", 0)):
            with pytest.raises(ValueError, match="update 2"):
                aggregate.apply(rule, [convert(update) for update in (updates[0], updates[6], invalid)], f=0)
