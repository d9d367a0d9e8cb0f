import numpy as np
import pandas as pd
import pytest

from conceptscale.data.synthetic import SYN, Effect, generate, generate_random_structure, syn
from conceptscale.errors import InputError


@pytest.mark.parametrize("number", SYN)
@pytest.mark.parametrize("step", [1, 12])
def test_truth_matches_the_significant_least_squares_coefficients(number, step):
    synthetic = syn(number, rows=6000)
    truth = synthetic.truth(step)[synthetic.drivers[:3]].stack()
    lagged = pd.concat({(lag, name): synthetic.data[name].shift(lag + step - 1) for lag, name in truth.index}, axis=1)
    lagged = lagged.dropna().to_numpy()
    target = synthetic.data.y.to_numpy()[-len(lagged) :]
    inverse_gram = np.linalg.inv(lagged.T @ lagged)
    weights = inverse_gram @ lagged.T @ target
    t_statistics = np.abs(weights) / np.sqrt(np.diag(inverse_gram)) / np.std(target - lagged @ weights)
    assert truth[t_statistics > 6].all()
    assert step > 1 or (t_statistics[truth] > 6).all()


def test_the_noise_level_matches_table_1():
    synthetic = syn(4)
    rows = np.arange(96, len(synthetic.data))
    signal = sum(effect(synthetic.data.to_numpy(), rows) for effect in synthetic.effects)
    target = synthetic.data.y.to_numpy()[rows]
    assert np.std(target - np.polyval(np.polyfit(signal, target, 1), signal)) == pytest.approx(0.10, rel=0.05)


def test_drivers_have_unit_variance_and_the_requested_persistence():
    drivers = generate([Effect([(1, 0)])], persistence=0.4, rows=20_000).data.drop(columns="y")
    np.testing.assert_allclose(drivers.std(), 1, atol=0.03)
    np.testing.assert_allclose(drivers.apply(pd.Series.autocorr), 0.4, atol=0.03)


def test_the_seed_determines_the_data_and_the_effects():
    pd.testing.assert_frame_equal(
        generate_random_structure(3, rows=200).data, generate_random_structure(3, rows=200).data
    )
    assert generate_random_structure(3, rows=200).effects != generate_random_structure(4, rows=200).effects


def test_truth_omits_unreadable_and_zero_weight_cells():
    effects = [Effect([(0, 0)]), Effect([(30, 1)], shape=np.cos), Effect([(5, 2)], weight=0)]
    assert not generate(effects, rows=50, persistence=0).truth(lookback=24).any(axis=None)
    over_horizon = generate(effects, rows=50).truth(range(1, 9), lookback=24).stack()
    assert list(over_horizon[over_horizon].index) == [(1, "x0"), (23, "x1"), (24, "x1")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: syn(9), "1 to 8"),
        (lambda: Effect([(-1, 0)]), "pairs"),
        (lambda: Effect((3, 0)), "pairs"),
        (lambda: Effect([(1, 0)], shape="sqare"), "square"),
        (lambda: generate([]), "at least one"),
        (lambda: generate([Effect([(1, 6)])]), "drivers=7"),
        (lambda: generate([Effect([(1, 0)])], persistence=1), "persistence"),
        (lambda: generate_random_structure(drivers=1), "two drivers"),
        (lambda: syn(1, rows=50).truth(0), "count from 1"),
    ],
)
def test_invalid_arguments_name_the_remedy(call, message):
    with pytest.raises(InputError, match=message):
        call()
