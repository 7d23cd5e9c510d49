"""Tests of the input forms, output types and validation errors of the aggregation rules."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedge import aggregate, codecs

parametrize_rules = pytest.mark.parametrize("rule", aggregate.RULES)
ROWS = np.random.default_rng(0).standard_normal((7, 600), dtype=np.float32)


def apply_rule(rule, updates):
    return aggregate.apply(rule, updates, f=1).result


def run_python(code, *arguments):
    """Run `code` in a new interpreter with `arguments`, and return its standard output."""
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=60).stdout


@parametrize_rules
def test_all_input_forms_give_the_same_result(rule, tmp_path):
    expected = apply_rule(rule, ROWS)
    ROWS.tofile(tmp_path / "rows")
    for updates in [
        list(ROWS),
        (row for row in ROWS),
        np.asfortranarray(ROWS),
        np.repeat(ROWS, 2, axis=1)[:, ::2],
        ROWS.astype(">f4"),
        np.frombuffer(b"x" + ROWS.tobytes(), np.float32, offset=1).reshape(ROWS.shape),
        np.memmap(tmp_path / "rows", np.float32, "r", shape=ROWS.shape),
        list(np.ma.masked_array(ROWS, mask=False)),
        [ROWS[0], *(bytearray(codecs.encode(row, "none")) for row in ROWS[1:])],
    ]:
        np.testing.assert_array_equal(apply_rule(rule, updates), expected, strict=True)
    layers = apply_rule(rule, [[row[:599].reshape(1, -1), row[599], row[:0]] for row in ROWS])
    assert [layer.shape for layer in layers] == [(1, 599), (), (0,)]
    np.testing.assert_allclose(np.append(layers[0], layers[1]), expected, atol=1e-6)
    dicts = [{"a": ROWS[0, :9], "b": ROWS[0, 9:]}] + [{"b": row[9:], "a": row[:9]} for row in ROWS[1:]]
    state = apply_rule(rule, dicts)
    np.testing.assert_allclose(np.append(state["a"], state["b"]), expected, atol=1e-6)
    assert apply_rule(rule, ROWS[:, :0]).shape == (0,)


def test_masked_values_are_rejected():
    rows = np.ma.masked_array(ROWS)
    rows[3, 5] = np.ma.masked
    for updates in [rows, list(rows), [*ROWS[:3], rows[3]], [{"weight": row} for row in rows]]:
        with pytest.raises(ValueError, match="masked values"):
            aggregate.median(updates)
    with pytest.raises(ValueError, match="masked values"):
        aggregate.StreamingMean().add(rows[3])
    with pytest.raises(ValueError, match="masked values"):
        codecs.encode(rows[3], "int8")


@parametrize_rules
def test_torch_state_dict_keeps_its_dtypes(rule):
    import torch

    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.uint8]
    rows = abs(torch.from_numpy(ROWS)) * 20
    states = [{str(dtype): row.to(dtype).reshape(20, 30).T for dtype in dtypes} for row in rows]
    states[0]["torch.float32"].requires_grad_()
    float64_states = [
        {name: tensor.detach().double().numpy() for name, tensor in state.items()} for state in states
    ]
    result, expected = apply_rule(rule, states), apply_rule(rule, float64_states)
    for dtype in dtypes:
        actual = result[str(dtype)]
        assert actual.dtype == dtype
        tolerance = (
            {"rtol": 4 * torch.finfo(dtype).eps + 1e-6} if dtype.is_floating_point else {"atol": 0.501}
        )
        np.testing.assert_allclose(actual.double(), expected[str(dtype)], **tolerance)
    assert torch.equal(apply_rule(rule, rows), torch.from_numpy(apply_rule(rule, rows.numpy())))
    decoded = codecs.decode(codecs.encode(rows.bfloat16(), "none"))
    np.testing.assert_array_equal(decoded, rows.bfloat16().float().numpy(), strict=True)


def test_result_dtype_promotion():
    assert aggregate.median(np.array([[1], [2]])).tolist() == [1.5]
    assert aggregate.weighted_mean([np.float16([0]), np.float32([2e9])]).tolist() == [1e9]
    counters = [{"w": np.ones(1), "steps": np.array(2**62 + 1)}] * 5
    assert aggregate.krum(counters, 1)["steps"] == 2**62 + 1


@parametrize_rules
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("preprocessing", [{}, {"clip": 1.0}, {"mix": 1}])
def test_error_names_the_non_finite_update(rule, non_finite, preprocessing):
    for n, row, column in [(7, 0, 0), (7, 3, 300), (7, 6, 599), (56, 55, 599)]:
        rows = np.tile(ROWS, (n // 7, 1))
        rows[row, column] = non_finite
        with pytest.raises(ValueError, match=f"update {row}: .*not finite"):
            aggregate.apply(rule, rows, f=1, **preprocessing)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aggregate.median([]), "no updates"),
        (lambda: aggregate.median(ROWS[:0]), "no updates"),
        (lambda: aggregate.median(ROWS[0]), "one row for each device"),
        (lambda: aggregate.median([ROWS[0], ROWS[1, :1]]), r"update 1: tensor 0 has shape \[1\]"),
        (lambda: aggregate.median([ROWS[0], [ROWS[1]]]), "expected one array"),
        (lambda: aggregate.median([{"a": ROWS[0]}, {"b": ROWS[1]}]), 'named "b"'),
        (lambda: aggregate.weighted_mean(ROWS, [1] * 6), "7 updates, but 6 weights"),
        (lambda: aggregate.weighted_mean(ROWS, [1] * 6 + [-1]), "not negative"),
        (lambda: aggregate.weighted_mean(ROWS, [1] * 6 + [np.nan]), "finite"),
        (lambda: aggregate.weighted_mean(ROWS, [0] * 7), "all zero"),
        (lambda: aggregate.weighted_mean([ROWS[0], ROWS[1] * np.nan], [1, 0]), "not finite"),
        (lambda: aggregate.trimmed_mean(ROWS, 4), "at least 9"),
        (lambda: aggregate.trimmed_mean(ROWS, -1), "count"),
        (lambda: aggregate.krum(ROWS, 3), "at least 9"),
        (lambda: aggregate.bulyan(ROWS, 2), "at least 11"),
        (lambda: aggregate.multi_krum(ROWS, 1, 8), "m must"),
        (lambda: aggregate.median(ROWS, mix=4), "mix must"),
        (lambda: aggregate.median(ROWS, clip=0), "clip must"),
        (lambda: aggregate.median(ROWS, clip="yes"), "clip must"),
        (lambda: aggregate.krum(np.zeros((16385, 1)), 1), "limit is 16384"),
        (lambda: aggregate.apply("krum", ROWS), "needs f"),
        (lambda: aggregate.apply("median", ROWS, weights=[1] * 7), "weights are for mean"),
        (lambda: aggregate.apply("mode", ROWS), "unknown"),
        (lambda: aggregate.set_simd_level("mmx"), "no SIMD level"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "updates", [None, {"a": ROWS}, codecs.encode(ROWS), ["text"], [None], ROWS + 1j, [{1: ROWS}]], ids=type
)
def test_invalid_types_raise_type_error(updates):
    with pytest.raises(TypeError):
        aggregate.median(updates)


def test_streaming_mean_sums_in_float64_and_merges():
    payloads = [
        codecs.encode({"b": row, "a": row[:3]}, codecs.CODECS[i % 4 + 1]) for i, row in enumerate(ROWS)
    ]
    decoded = np.array(
        [np.concatenate(list(codecs.decode(payload).values())) for payload in payloads], np.float64
    )
    mean, other = aggregate.StreamingMean(), aggregate.StreamingMean()
    other.add(dict(reversed(codecs.decode(payloads[0]).items())))
    for weight, payload in enumerate(payloads[1:], 2):
        target = mean if weight % 2 else other
        target.add(payload, weight)
    mean.merge(other)
    mean.merge(aggregate.StreamingMean())
    assert (mean.count, mean.weight, other.count) == (7, 28, 4)
    np.testing.assert_allclose(mean.total(), np.arange(1, 8) @ decoded, atol=1e-13)
    np.testing.assert_allclose(mean.result()["b"], np.float32(mean.total()[:600] / 28), strict=True)


def test_rejected_update_leaves_streaming_mean_unchanged():
    mean = aggregate.StreamingMean()
    valid = np.tile(ROWS[0], 40)
    trailing_nan = np.append(valid[1:], np.nan)
    for call in (mean.result, mean.total, lambda: mean.add(trailing_nan[1:])):
        with pytest.raises(ValueError):
            call()
    mean.add(valid, 2)
    corrupted = codecs.encode(valid)[:-4] + bytes(4)
    for update, weight in [
        (trailing_nan, 1),
        (corrupted, 1),
        (valid[1:], 1),
        (valid, 0),
        (valid, np.nan),
        (valid, 1e308),
    ]:
        with pytest.raises(ValueError):
            mean.add(update, weight)
    assert (mean.count, mean.weight) == (1, 2)
    np.testing.assert_array_equal(mean.result(), valid, strict=True)


def test_streaming_mean_is_thread_safe():
    mean = aggregate.StreamingMean()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(mean.add, [np.full(50_000, i) for i in range(200)]))
    mean.merge(mean)
    assert mean.count == 400 and (mean.result() == 99.5).all()


def test_aggregation_is_fork_safe_and_imports_only_numpy():
    code = """
import os, sys, numpy
preloaded = set(sys.modules)
from fedge import aggregate, codecs
print({name.split(".")[0] for name in set(sys.modules) - preloaded} - sys.stdlib_module_names - {"numpy"})
aggregate.set_threads(2)
x = numpy.ones((9, 500_000), "float32")
aggregate.median(x)
if os.fork() == 0:
    os._exit(int(aggregate.median(x).mean()) + 6)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(code).split() == ["{'fedge'}", "7"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rules_do_not_decode_payloads_into_memory():
    code = """
import pathlib, re, numpy
from fedge import aggregate, codecs
read_peak_kb = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
aggregate.set_threads(2)
row = numpy.random.default_rng(0).standard_normal(500_000, "float32")
payloads = [codecs.encode(row, "int4", seed) for seed in range(50)]
initial_peak_kb = read_peak_kb()
mean = aggregate.StreamingMean()
for payload in payloads:
    mean.add(payload)
for rule in aggregate.RULES:
    aggregate.apply(rule, payloads, f=5, clip="auto", mix=5)
print(read_peak_kb() - initial_peak_kb)
"""
    assert int(run_python(code)) < 20_000  # In kB. The decoded updates would take 100,000.
