import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import conceptscale as cs
from conceptscale.data.batches import Batches
from conceptscale.data.synthetic import Effect, generate, generate_random_structure, syn
from conceptscale.errors import InputError
from conceptscale.explain.metrics import average_precision
from conceptscale.forecasters.saliency_forecaster import SaliencyForecaster
from conceptscale.metrics import compute_mse
from conceptscale.models.saliency.lag_regression import prune_features, split_horizon
from conceptscale.models.saliency.network import build_pyramid, compute_seasonal_profile, smooth_gradient

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")


def make_estimator(target="y", **arguments):
    return SaliencyForecaster(
        target, **{"lookback": 24, "horizon": 6, "steps": 40, "terms": 12, "width": 16, **arguments}
    )


def make_hourly_frame(**columns):
    frame = pd.DataFrame(columns)
    return frame.set_axis(pd.date_range("2022-01-03", periods=len(frame), freq="h"))


def compute_backtest_mse(model, data):
    backtest = model.backtest(data, data.index[model.lookback_])
    return compute_mse(backtest.actual, backtest.forecast)


@pytest.fixture(scope="module")
def synthetic():
    effects = [Effect([(9, 0)]), Effect([(20, 1)], shape="abs"), Effect([(8, 1), (15, 2)])]
    return generate(effects, drivers=4, rows=2500)


@pytest.fixture(scope="module")
def model(synthetic):
    return make_estimator().fit(synthetic.data[:2000])


@pytest.mark.parametrize(
    "source", [syn(1), syn(2), syn(8), generate_random_structure(7)], ids=["1", "2", "8", "random"]
)
def test_the_map_finds_the_true_features_and_not_the_targets_own(source):
    fitted = SaliencyForecaster("y", lookback=96, horizon=3, steps=30, width=16).fit(source.data[:8000])
    assert average_precision(fitted.saliency(source.data[8000:8400]), source.truth())["map"] > 0.98


@pytest.mark.parametrize("step", [1, 4, 6])
def test_the_map_moves_with_the_step(synthetic, model, step):
    assert average_precision(model.saliency(synthetic.data[2000:], step), synthetic.truth(step, 24))["map"] == 1


def test_the_horizons_map_covers_every_steps_features(synthetic, model):
    truth = synthetic.truth(range(1, 7), 24)
    assert average_precision(model.saliency(synthetic.data[2000:], None), truth)["map"] > 0.99


def test_features_outside_the_map_do_not_move_the_forecast(synthetic, model):
    history = synthetic.data[2100:2124]
    unread = (model.saliency(history) == 0).sort_index(ascending=False)[history.columns].to_numpy()
    assert unread.mean() > 0.9
    assert model.predict(history + unread).y.iloc[0] == pytest.approx(model.predict(history).y.iloc[0], abs=1e-5)


def test_the_map_is_gradient_times_input_and_a_third_of_that_against_the_forecast(synthetic, model):
    batch = Batches(model.make_backtest_windows(synthetic.data[2000:2030]))[:]
    gradients = torch.autograd.functional.jacobian(lambda past: model.network_(batch._replace(past=past)), batch.past)
    direction = (model.network_(batch) - model.network_(batch._replace(past=0 * batch.past)))[0, 2, 0].sign()
    attribution = direction * gradients[0, 2, 0] * batch.past
    assert attribution.min() < 0 < attribution.max()
    torch.testing.assert_close(
        model.compute_input_saliency(batch, 3, 0)[0], attribution.where(attribution > 0, -attribution / 3)
    )


def test_terms_are_listed_as_formulas(model):
    assert {"x0[t-9]", "max(x1[t-20], 0)", "x2[t-15] × x1[t-8]"} <= set(model.terms_["term"])


def test_a_target_that_feeds_back_keeps_its_own_lag():
    covariate, noise = np.random.default_rng(0).standard_normal((2, 3000))
    target = pd.Series(np.roll(covariate, 10) + 0.3 * noise).ewm(alpha=0.2, adjust=False).mean()
    data = make_hourly_frame(y=target, x=covariate)
    top = make_estimator().fit(data[:2500]).saliency(data[2500:]).stack().nlargest(2)
    assert set(top.index) == {(1, "y"), (10, "x")}


def test_the_exact_lag_of_a_slow_covariate_is_found():
    steps, noise = np.random.default_rng(0).standard_normal((2, 3000))
    data = make_hourly_frame(x=steps.cumsum()).assign(y=lambda frame: frame.x.shift(13).bfill() + 0.2 * noise)
    assert make_estimator().fit(data[:2500]).saliency(data[2500:])["x"].idxmax() == 13


def test_each_of_many_targets_has_its_own_map():
    covariate, *noise = np.random.default_rng(0).standard_normal((3, 2000))
    data = make_hourly_frame(
        a=np.roll(covariate, 7) + 0.2 * noise[0], b=np.abs(np.roll(covariate, 16)) + 0.2 * noise[1], x=covariate
    )
    fitted = make_estimator(["a", "b"]).fit(data)
    assert [fitted.saliency(data[-200:], target=name).stack().idxmax() for name in "ab"] == [(7, "x"), (16, "x")]


def test_known_columns_are_used_at_every_step():
    data = generate([Effect([(0, 0)], shape="abs"), Effect([(0, 0), (0, 1)])], drivers=2, rows=2500).data
    future_aware = make_estimator(known=["x0", "x1"]).fit(data[:2000])
    assert compute_backtest_mse(future_aware, data[2000:]) < 0.02
    assert future_aware.saliency(data[2000:], step=4)["x0"].idxmax() == -3


def test_a_random_walk_is_forecast_by_its_last_value():
    data = make_hourly_frame(
        **dict(zip("abcd", np.random.default_rng(0).standard_normal((4, 4000)).cumsum(axis=1), strict=True))
    )
    fitted = make_estimator(list("abcd"), horizon=48, steps=100).fit(data)
    assert (fitted.predict(data) - data.iloc[-1]).abs().max(axis=None) < 0.3


@pytest.fixture(scope="module")
def wind_data():
    "A skewed target that reverts to its mean within two days, and a random walk."
    noise = np.random.default_rng(0).standard_normal((2, 6000))
    wind = np.exp(3 * pd.Series(noise[0]).ewm(alpha=0.06).mean())
    return make_hourly_frame(wind=wind.mask(noise[1] > 2), walk=noise[1].cumsum())


@pytest.fixture(scope="module")
def reverting_model(wind_data):
    return make_estimator(["wind", "walk"], horizon=72, terms=0).fit(wind_data[:5000])


def test_only_a_stationary_target_reverts_to_its_long_run_level(wind_data, reverting_model):
    high_wind = wind_data[-24:].assign(wind=2.5)
    assert reverting_model.predict(high_wind)["wind"].iloc[-1] == pytest.approx(wind_data["wind"].mean(), abs=0.3)
    difference = reverting_model.predict(high_wind + np.array([0, 5])) - reverting_model.predict(high_wind)
    assert difference["walk"].to_numpy() == pytest.approx(5, abs=1e-3)


def test_a_level_outside_the_training_range_does_not_revert(wind_data, reverting_model):
    assert reverting_model.predict(wind_data[-24:] + 10)["wind"].min() > 10


def test_mean_reversion_survives_saving_and_refitting(wind_data, reverting_model, tmp_path):
    reverting_model.save(tmp_path / "model")
    loaded = cs.load(tmp_path / "model")
    high_wind = wind_data[-24:].assign(wind=2.5)
    pd.testing.assert_frame_equal(loaded.predict(high_wind), reverting_model.predict(high_wind))
    new_data = wind_data.assign(wind=wind_data["wind"] + 1)
    assert loaded.refit(new_data).predict(high_wind + 1)["wind"].iloc[-1] == pytest.approx(
        new_data["wind"].mean(), abs=0.3
    )


def make_shops(sizes, seed):
    generator = np.random.default_rng(seed)
    frames = []
    for size in sizes:
        advert, noise = generator.standard_normal((2, 900))
        sales = 10 + 2 * np.sin(2 * np.pi * np.arange(900) / 24) + np.roll(advert, 8) + 0.1 * noise
        frames.append(make_hourly_frame(y=size * sales, advert=advert, shop=f"shop {size}"))
    return pd.concat(frames)


def test_series_of_very_different_size_are_all_forecast():
    fitted = make_estimator(series="shop", lookback=48).fit(make_shops([1, 30, 10_000], seed=0))
    for size in (1, 500, 10_000):  # the second was not in training
        new_data = make_shops([size], seed=1)
        assert compute_backtest_mse(fitted, new_data) / size**2 < 0.15
        assert fitted.saliency(new_data)["advert"].idxmax() == 8


def test_missing_values_do_not_hide_the_true_features(synthetic):
    data = synthetic.data.mask(np.random.default_rng(0).random(synthetic.data.shape) < 0.05)
    data.iloc[:40, -1] = np.nan
    saliency = make_estimator().fit(data[:2000]).saliency(data[2000:])
    assert average_precision(saliency, synthetic.truth(1, 24)[synthetic.drivers])["map"] == 1


def test_a_loaded_model_refits_with_the_same_terms(synthetic, model, tmp_path):
    model.save(tmp_path / "model")
    refitted = cs.load(tmp_path / "model").refit(synthetic.data)
    assert refitted.terms_["term"].equals(model.terms_["term"])
    assert not refitted.terms_["weight"].equals(model.terms_["weight"])
    assert compute_backtest_mse(refitted, synthetic.data[2000:]) < 0.02


def test_without_terms_only_the_target_is_read(synthetic):
    fitted = make_estimator(terms=0).fit(synthetic.data[:600]).refit(synthetic.data[:700])
    assert fitted.terms_.empty
    assert fitted.saliency(synthetic.data[-100:], None)["y"].sum() == pytest.approx(1)


@pytest.mark.parametrize(("rows", "lookback", "horizon"), [(8, 1, 1), (12, 2, 1), (20, 3, 2), (60, 7, 9), (200, 97, 1)])
@pytest.mark.parametrize("values", ["noise", "constant", "flags"])
def test_the_smallest_tables_give_finite_forecasts(rows, lookback, horizon, values):
    noise = np.random.default_rng(0).standard_normal((2, rows))
    y, x = {"noise": noise, "constant": np.ones((2, rows)), "flags": noise > 1}[values]
    data = make_hourly_frame(y=y, x=x)
    fitted = make_estimator(known="x", lookback=lookback, horizon=horizon, steps=3).fit(data)
    assert np.isfinite(fitted.backtest(data, data.index[lookback])["forecast"]).all()
    assert fitted.saliency(data, None).sum(axis=None) == pytest.approx(1)


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("terms", -1), ("terms", 10**6), ("width", 1.5)])
def test_an_invalid_budget_is_named(synthetic, name, value):
    with pytest.raises(InputError, match=name):
        make_estimator(**{name: value}).fit(synthetic.data)


def test_a_trend_is_not_mistaken_for_a_cycle():
    clock = torch.arange(120)
    assert compute_seasonal_profile(clock[None] / 30, clock, [12]).abs().max() < 1e-5


@given(st.integers(1, 800))
def test_bands_cover_each_step_once(horizon):
    assert [step for band in split_horizon(horizon) for step in band] == list(range(horizon))


@given(st.integers(1, 300))
def test_the_pyramid_holds_means_that_end_at_the_newest_row(lookback):
    weights = build_pyramid(torch.eye(lookback))
    torch.testing.assert_close(weights.sum(dim=0), torch.ones(weights.shape[1]))
    assert weights[-1][weights[-1] > 0].tolist() == [1 / scale for scale in (1, 2, 4) if scale <= lookback]


def test_pruning_keeps_the_incumbent_of_two_copies_and_respects_max_count():
    features = np.random.default_rng(0).standard_normal((500, 3))
    table = np.column_stack([features, features[:, 0], np.zeros(500), features @ [3, 2, 1]])
    gram = table.T @ table
    penalties = np.full(5, 0.03)
    assert prune_features(gram, penalties, incumbents=3)[0].tolist() == [True, True, True, False, False]
    assert prune_features(gram, penalties, incumbents=3, max_count=2)[0].tolist() == [True, True, False, False, False]


def test_the_horizons_map_agrees_between_seeds():
    noise = np.random.default_rng(0).standard_normal((4, 1500))
    persistent = pd.DataFrame(noise.T).ewm(alpha=0.05).mean() + 0.2 * noise[::-1, ::-1].T
    data = make_hourly_frame(**dict(zip("abcd", persistent.to_numpy().T, strict=True)))
    models = [make_estimator(list("abcd"), lookback=96, horizon=48, terms=0, steps=150, seed=seed) for seed in (0, 1)]
    maps = pd.concat([model.fit(data).saliency(data[-300:], None).stack() for model in models], axis=1)
    top = maps.loc[maps.mean(axis=1).nlargest(len(maps) // 10).index]
    assert top.corr(method="spearman").iloc[0, 1] > 0.9


@given(st.integers(1, 100), st.floats(0.25, 8))
def test_smoothing_conserves_the_sum_a_constant_and_the_newest_lag(lookback, max_std):
    matrix = smooth_gradient(torch.eye(lookback), max_std)
    torch.testing.assert_close(matrix.sum(dim=0), torch.ones(lookback))
    torch.testing.assert_close(matrix.sum(dim=1), torch.ones(lookback))
    assert matrix.min() >= 0
    assert matrix[-1, -1] == 1
