"""Segment statistics, the summary table and regimes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import signal, stats

from conceptscale.concepts.statistics import STATISTICS, compute_correlation, compute_statistic, get_hours_per_step
from conceptscale.concepts.summary import find_regimes, summarize_windows
from conceptscale.data.schema import Schema
from conceptscale.data.simulated import KNOWN, simulate_air
from conceptscale.data.windows import make_training_windows
from conceptscale.errors import InputError


def make_windows(frame, target, known=(), lookback=24, horizon=8):
    return make_training_windows(frame, None, Schema.fit(frame, target, list(known)), lookback, horizon)[0]


@pytest.mark.parametrize("row_count", [4, 7, 24, 97])
def test_statistics_agree_with_scipy(row_count):
    segments = np.random.default_rng(row_count).gamma(2, 3, size=(9, row_count))
    frequencies, power = (part[..., 1:] for part in signal.periodogram(segments, fs=2.0))
    if row_count % 2 == 0:
        power[:, -1] /= 2
    expected = {
        "std": stats.tstd(segments, axis=-1, ddof=0),
        "skewness": stats.skew(segments, axis=-1),
        "kurtosis": stats.kurtosis(segments, axis=-1),
        "slope": [stats.linregress(range(row_count), segment).slope for segment in segments],
        "fft_dom_period_h": 1 / frequencies[power.argmax(axis=-1)],
        "fft_spec_entropy": stats.entropy(power, base=row_count // 2, axis=-1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(
            compute_statistic(name, segments, hours_per_step=0.5), values, rtol=1e-9, err_msg=name
        )


def test_cycles_are_measured_in_hours():
    hours = np.arange(384) / 4
    wave = 3 * np.sin(2 * np.pi * hours / 12 + 1) + np.sin(2 * np.pi * hours / 48)
    expected = {
        "fft_dom_period_h": 12,
        "fft_dom_amp": 3,
        "fft_amp_p12h": 3,
        "fft_amp_p24h": 0,
        "fft_lowfreq_ratio": 0.1,
    }
    assert {name: compute_statistic(name, wave, get_hours_per_step("15min")) for name in expected} == pytest.approx(
        expected
    )
    assert compute_statistic("fft_amp_p24h", wave, get_hours_per_step("D")) == 0


@given(st.integers(1, 40).flatmap(lambda row_count: arrays(float, (5, row_count), elements=st.floats(-1e12, 1e12))))
def test_results_are_finite_and_do_not_depend_on_the_batch(segments):
    for name in STATISTICS:
        batched = compute_statistic(name, np.asfortranarray(segments))
        assert np.isfinite(batched).all(), name
        assert batched.tolist() == [compute_statistic(name, segment) for segment in segments], name


@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_unitless_statistics_ignore_the_scale(scale):
    segments = np.random.default_rng(0).normal(size=(4, 30))
    for name, entry in STATISTICS.items():
        expected = compute_statistic(name, segments) * (scale if entry.unit == "channel" else 1)
        np.testing.assert_allclose(compute_statistic(name, segments * scale), expected, rtol=1e-8, err_msg=name)


def test_a_constant_segment_has_zero_shape_statistics():
    constant = np.full(23, 1013.1)
    levels = {"mean", "median", "min", "max", "first", "last", "volume"}
    assert {name for name in STATISTICS if compute_statistic(name, constant) != 0} == levels
    assert compute_correlation(constant, np.arange(23)) == 0


def test_an_unknown_statistic_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'skewness'"):
        compute_statistic("skew", np.ones(3))


def test_a_summary_excludes_the_targets_future():
    air = simulate_air(200)
    changed = air.copy()
    changed.loc[air.index[100:], "pm25"] *= 3
    before, after = (
        summarize_windows(make_windows(frame, "pm25", KNOWN), 4).loc[: air.index[100]] for frame in (air, changed)
    )
    assert len(before) == 77
    pd.testing.assert_frame_equal(before, after)


def test_a_summary_does_not_copy_the_windows():
    frame = pd.DataFrame({"y": np.sin(np.arange(20_000))}, pd.date_range("2020", periods=20_000, freq="h"))
    windows = make_windows(frame, "y", lookback=1000)
    tracemalloc.start()
    summary = summarize_windows(windows, statistics=["std"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(summary) == len(windows)
    assert peak < len(windows) * 1000 * 8 / 3


def test_regimes_recover_simulated_states():
    busy = np.arange(1200) >= 900
    noise = np.random.default_rng(0).normal(size=(2, 1200))
    columns = {"y": 50 * busy + noise[0] * (1 + 9 * busy), "x": noise[1], "shift": np.where(busy, "night", "day")}
    windows = make_windows(pd.DataFrame(columns, pd.date_range("2020", periods=1200, freq="h")), "y")
    regimes = find_regimes(windows, count=2)
    assert regimes.dominant["shift"].tolist() == ["day", "night"]
    assert regimes.purity["shift"].min() > 0.9
    assert regimes.z_scores["y"].tolist() == pytest.approx([-0.57, 1.7], abs=0.15)
    assert regimes.to_frame()["share"].tolist() == pytest.approx([0.75, 0.25], abs=0.03)
    pd.testing.assert_series_equal(regimes.labels, find_regimes(windows, count=2).labels)


def test_the_regime_count_is_limited_to_the_distinct_windows():
    frame = pd.DataFrame({"y": np.arange(60) % 2}, pd.date_range("2020", periods=60, freq="D"))
    assert len(find_regimes(make_windows(frame, "y", lookback=4, horizon=2)).to_frame()) == 2
