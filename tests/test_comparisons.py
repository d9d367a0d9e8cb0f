import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

from conceptscale.experiments.comparisons import compare_errors, compare_scores, find_baseline_weakness
from conceptscale.experiments.protocols import generate_dataset, score_forecasts


def make_runs(window_errors, model="model", **columns):
    runs = pd.DataFrame({"window_mae": list(map(list, window_errors)), "mae": np.mean(window_errors, axis=1)})
    defaults = {"dataset": "toy", "windows": 128, "budget": "2,000 steps of 16 windows"}
    return runs.assign(model=model, seed=runs.index, **(defaults | columns))


def test_equal_models_with_autocorrelated_errors_are_rarely_told_apart():
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(100):
        noise = signal.lfilter([1], [1, -0.7], rng.normal(0, 0.05, (2, 1, 128)))
        errors = np.exp(noise + rng.normal(0, 0.002, (2, 3, 1)))
        outcomes.append(compare_errors("", make_runs(errors[0]), make_runs(errors[1])).outcome)
    assert outcomes.count(None) >= 80


@pytest.mark.parametrize(("margin", "expected"), [(0.05, False), (0.08, None), (0.1, True)])
def test_the_margin_decides_a_paired_difference(margin, expected):
    difficulty = np.random.default_rng(0).gamma(2, 1, 128)
    errors = np.outer([0.998, 1, 1.002], difficulty)
    assert compare_errors("", make_runs(1.08 * errors), make_runs(errors), margin=margin).outcome is expected


def test_one_seed_or_missing_window_errors_decide_nothing():
    runs = make_runs(np.ones((3, 128)))
    baseline_runs = make_runs(np.full((3, 128), 2.0))
    assert compare_errors("", runs, baseline_runs).outcome is True
    assert compare_errors("", runs[:1], baseline_runs[:1]).outcome is None
    assert compare_errors("", runs, baseline_runs.drop(columns="window_mae")).outcome is None


def test_the_interval_over_seeds_is_welchs():
    scores = [1.0, 1.4, 0.9]
    baseline_scores = [0.5, 0.52, 0.6, 0.4]
    expected = stats.ttest_ind(scores, baseline_scores, equal_var=False).confidence_interval(0.9)
    comparison = compare_scores("", scores, baseline_scores)
    assert comparison.estimate - comparison.half_width == pytest.approx(expected.low)


@pytest.mark.parametrize(
    ("columns", "published_mae", "expected"),
    [
        ({}, 0.96, ""),
        ({"budget": "185 trees"}, 1, ""),
        ({"budget": "500 steps of 32 windows, width 32"}, 1, "as little as 50% of the training windows"),
        ({"converged": False}, 1, "stopped before converging"),
        ({}, 0.94, "up to 6% worse than published"),
    ],
)
def test_a_weak_baseline_is_named(columns, published_mae, expected):
    errors = np.ones((3, 128))
    published = pd.DataFrame({"model": ["TFT"], "dataset": "toy", "mae": published_mae})
    assert find_baseline_weakness(make_runs(errors), make_runs(errors, "TFT", **columns), published) == expected


def test_the_errors_by_window_average_to_the_test_error():
    dataset = generate_dataset("bike")
    scores = score_forecasts(lambda origins: np.zeros((len(origins), 113)), dataset, 113, by_window=True)
    assert len(scores["window_mae"]) == scores["windows"] == 128
    assert np.mean(scores["window_mae"]) == pytest.approx(scores["mae_standardised"], rel=1e-3)
    assert np.mean(scores["window_mse"]) == pytest.approx(scores["mse_standardised"], rel=1e-3)
