"""Maps, post-hoc methods and metrics, on models whose every effect is known in closed form."""

import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import conceptscale as cs
from conceptscale.concepts.rules import Stat
from conceptscale.errors import InputError
from conceptscale.explain.explanation import CLIP_LABEL
from conceptscale.explain.metrics import average_precision, faithfulness
from conceptscale.explain.posthoc import feature_ablation, integrated_gradients, shaptime
from conceptscale.forecasters.base import Forecaster
from conceptscale.forecasters.saliency_model import SaliencyModel

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning", "ignore:::shap")
LOOKBACK = 12
HORIZON = 3


def make_table(rows=160, seed=0):
    rng = np.random.default_rng(seed)
    index = pd.date_range("2024-01-01", periods=rows, freq="h", tz="Europe/Paris")
    data = pd.DataFrame(rng.normal(5, 3, (rows, 3)), index, ["y", "k", "x"])
    return data.assign(kind=rng.choice(["a", "b", "c"], rows))


class FormulaNetwork(nn.Module):
    "Step s is 2 y[lag 1] - x[lag 5] + k[step s], plus `interaction` times y[lag 1] x[lag 10], all standardised."

    def __init__(self, x_channel, interaction):
        super().__init__()
        self.x_channel = x_channel
        self.interaction = interaction

    def forward(self, batch):
        y = batch.past[..., 0]
        x = batch.past[..., self.x_channel]
        shared = 2 * y[:, -1] - x[:, -5] + self.interaction * y[:, -1] * x[:, -10]
        return shared[:, None, None] + (batch.future if batch.future.numel() else torch.zeros(HORIZON, 1))


class LinearModel(SaliencyModel):
    interaction = 0.0

    def _fit_windows(self, train, validation):
        self.network_ = FormulaNetwork(self.schema_.get_channel_index("x"), self.interaction)

    def compute_input_saliency(self, batch, step, target):
        past = torch.zeros_like(batch.past)
        future = torch.zeros_like(batch.future)
        x = self.network_.x_channel
        past[:, -1, 0] = 2 * batch.past[:, -1, 0].abs()
        past[:, -5, x] = batch.past[:, -5, x].abs()
        rows = slice(None) if step is None else slice(step - 1, step)
        future[:, rows] = batch.future[:, rows].abs()
        return past, future


class InteractionModel(LinearModel):
    interaction = 0.5


class NonDifferentiableModel(Forecaster):
    "The same formula without gradients, as in the concept estimators; `jump` is added where x[lag 2] > 6."

    jump = 0.0

    def _fit_windows(self, train, validation):
        self.network_ = nn.Identity()

    def forecast_unclipped(self, windows):
        schema = self.schema_

        def read_standardized(name, *offsets):
            channel = schema.get_channel_index(name)
            return (windows.read_channel(channel, np.array([offsets])) - schema.center[channel]) / schema.scale[channel]

        is_above_threshold = windows.read_channel(schema.get_channel_index("x"), np.array([[-2]])) > 6
        forecast = (
            2 * read_standardized("y", -1)
            - read_standardized("x", -5)
            + read_standardized("k", 0, 1, 2)
            + self.jump * is_above_threshold
        )
        return (forecast * schema.scale[0] + schema.center[0])[..., None]


class DiscontinuousModel(NonDifferentiableModel):
    jump = 1.0


def fit_model(model_class=LinearModel, data=None, **arguments):
    arguments = {"known": "k", "lookback": LOOKBACK, "horizon": HORIZON, "device": "cpu", **arguments}
    return model_class("y", **arguments).fit(make_table() if data is None else data)


def compute_expected_effects(model, data, step):
    z_scores = {
        name: (data[name] - model.schema_.center[channel]) / model.schema_.scale[channel]
        for name, channel in get_channel_indices(model).items()
    }
    origin = len(data) - HORIZON
    return {
        (1, "y"): 2 * z_scores["y"].iloc[origin - 1],
        (5, "x"): -z_scores["x"].iloc[origin - 5],
        (1 - step, "k"): z_scores["k"].iloc[origin + step - 1],
    }


def get_channel_indices(model):
    return {name: model.schema_.get_channel_index(name) for name in "ykx"}


@pytest.mark.parametrize("model_class", [LinearModel, NonDifferentiableModel])
@pytest.mark.parametrize("method", [feature_ablation, integrated_gradients])
def test_effects_of_a_linear_model_are_its_terms(model_class, method):
    model = fit_model(model_class)
    data = make_table()
    actual = method(model, data, step=2, by="cell", windows=1).values.iloc[0]
    expected = pd.Series(compute_expected_effects(model, data, 2)).reindex(actual.index, fill_value=0.0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("model_class", [LinearModel, NonDifferentiableModel])
def test_the_whole_horizon_is_the_mean_absolute_attribution_over_steps(model_class):
    model = fit_model(model_class)
    data = make_table()
    steps = [feature_ablation(model, data, step=step, by="lag", windows=3).values.abs() for step in (1, 2, 3)]
    horizon_effects = feature_ablation(model, data, step=None, by="lag", windows=3).values
    np.testing.assert_allclose(horizon_effects, sum(steps) / 3, atol=1e-5)
    changes = [abs(sum(compute_expected_effects(model, data, step).values())) for step in (1, 2, 3)]
    gradients = integrated_gradients(model, data, step=None, windows=1).values
    assert gradients.sum(axis=1).item() == pytest.approx(np.mean(changes), abs=1e-5)


def test_central_differences_count_a_discontinuity_once():
    data = make_table()
    data.iloc[-HORIZON - 2, 2] = 9.3
    actual = integrated_gradients(fit_model(DiscontinuousModel), data, by="lag", windows=1).values.iloc[0]
    assert actual[2] == pytest.approx(1, abs=1e-4)


def test_shaptime_is_the_shapley_formula():
    model = fit_model(InteractionModel)
    data = make_table()
    actual = shaptime(model, data, step=1, segments=3, windows=1).values.iloc[0]
    assert [(lags.left, lags.right) for lags in actual.index] == [(9, 12), (5, 8), (1, 4), (-2, 0)]
    recent = data.iloc[-LOOKBACK - HORIZON :]
    means = {name: model.schema_.center[channel] for name, channel in get_channel_indices(model).items()}

    def compute_coalition_value(present):
        masked = recent.copy()
        for name, mean in means.items():
            masked.loc[~np.isin(np.arange(len(recent)) // 4, present), name] = mean
        with torch.no_grad():
            return model.forecast_unclipped(
                model.make_forecast_windows(masked.iloc[:LOOKBACK], masked.iloc[LOOKBACK:])
            )[0, 0, 0]

    coalition_values = {
        coalition: compute_coalition_value(coalition)
        for size in range(5)
        for coalition in itertools.combinations(range(4), size)
    }
    expected = [
        sum(
            (coalition_values[tuple(sorted((*coalition, segment)))] - value) / (4 * math.comb(3, len(coalition)))
            for coalition, value in coalition_values.items()
            if segment not in coalition
        )
        for segment in range(4)
    ]
    np.testing.assert_allclose(actual * model.schema_.scale[0], expected, atol=1e-4)


@pytest.mark.parametrize("segments", [1, 5, 14])
def test_shaptime_takes_any_number_of_segments(segments):
    model = fit_model(known=None, past=["x"], lookback=10)
    actual = shaptime(model, make_table(), step=None, segments=segments, windows=1)
    assert actual.values.shape == (1, min(segments, 10))
    assert actual.saliency.shape == (10, 2)


@pytest.mark.parametrize("name", ["ConceptForecaster", "ConceptTS", "CrossScaleNet", "SaliencyForecaster"])
def test_attributions_of_every_estimator_sum_to_its_change_from_the_baseline(name):
    concepts = [cs.Concept("high k", Stat("k") > 6), cs.Concept("high x", Stat("x") > 5.5, "lookback")]
    sizes = {"features": 4, "encoder_blocks": 1, "width": 16, "decoder_hidden": 16, "gru": 4, "summary": 4}
    budget = {
        "ConceptForecaster": {"concepts": concepts, "steps": 20},
        "ConceptTS": {"concepts": concepts, "steps": 4, "sizes": sizes, "sub_window": 3, "learning_rate": 1e-2},
        "CrossScaleNet": {"epochs": 1, "steps_per_epoch": 2},
        "SaliencyForecaster": {"steps": 20},
    }
    data = make_table()[["y", "k", "x"]]
    model = fit_model(getattr(cs, name), data, **budget[name])
    future_row_count = HORIZON * bool(model.schema_.known)
    recent = data.iloc[-LOOKBACK - future_row_count :]
    baseline_rows = recent.assign(
        **{column: model.schema_.center[channel] for column, channel in get_channel_indices(model).items()}
    )
    with torch.no_grad():
        forecast, baseline_forecast = (
            model.forecast_unclipped(model.make_forecast_windows(rows[:LOOKBACK], rows[LOOKBACK:]))
            for rows in (recent, baseline_rows)
        )
    change = (forecast - baseline_forecast)[0, 1, 0] / model.schema_.scale[0]
    assert abs(change) > 1e-3
    assert shaptime(model, recent, step=2, segments=3).values.sum(axis=1).item() == pytest.approx(change, abs=1e-4)
    assert integrated_gradients(model, recent, step=2).values.sum(axis=1).item() == pytest.approx(change, rel=0.05)
    ablation = feature_ablation(model, recent, step=2)
    scores = faithfulness(model, recent, {"ablation": ablation}, shares=1, step=2).loc["ablation"]
    np.testing.assert_allclose(scores, [[0, abs(change)]], atol=1e-4)


def test_batch_size_is_bounded_and_does_not_affect_results(monkeypatch):
    model = fit_model(InteractionModel)
    data = make_table()
    methods = (feature_ablation, integrated_gradients, shaptime)
    before = [method(model, data, windows=1).values for method in methods]
    sizes = []
    monkeypatch.setattr(model, "get_chunk_size", lambda: 7)
    model.network_.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    states = np.random.get_state()[1].copy(), torch.get_rng_state()
    for method, expected in zip(methods, before, strict=True):
        np.testing.assert_allclose(method(model, data, windows=1).values, expected, atol=1e-5)
    assert max(sizes) == 7
    assert (states[0] == np.random.get_state()[1]).all()
    assert torch.equal(states[1], torch.get_rng_state())


def test_gradients_work_under_no_grad():
    model = fit_model()
    data = make_table()
    with torch.no_grad():
        actual = integrated_gradients(model, data, windows=1).values
    pd.testing.assert_frame_equal(actual, integrated_gradients(model, data, windows=1).values)


def test_the_window_baseline_removes_the_shape_and_keeps_the_level():
    model = fit_model()
    constant_x = make_table().assign(x=100.0)
    assert (
        feature_ablation(model, constant_x, by="variable", baseline="window", windows=2).values["x"].abs().max() < 1e-4
    )
    assert feature_ablation(model, constant_x, by="variable", windows=2).values["x"].abs().min() > 10


def test_a_map_has_the_documented_shape():
    saliency = fit_model().saliency(make_table(), step=3)
    assert list(saliency.index) == list(range(-2, 13))
    assert list(saliency.columns) == ["y", "k", "kind", "x"]
    assert saliency.sum().sum() == pytest.approx(1)
    assert (saliency >= 0).all().all()
    assert set(saliency.stack()[lambda value: value > 0].index) == {(1, "y"), (5, "x"), (-2, "k")}
    assert type(saliency * 2) is pd.DataFrame
    assert pickle.loads(pickle.dumps(saliency)).equals(saliency)


def test_a_map_is_the_mean_of_every_look_back():
    model = fit_model(known=None)
    data = make_table(LOOKBACK + 4)
    maps = [model.saliency(data.iloc[start : start + LOOKBACK]) for start in range(5)]
    assert list(maps[0].index) == list(range(1, 13))
    np.testing.assert_allclose(model.saliency(data), sum(maps) / 5, atol=1e-7)


def test_windows_without_an_observed_target_are_skipped():
    model = fit_model(known=None)
    first = make_table(40)
    last = make_table(40).shift(500, freq="h")
    assert len(feature_ablation(model, pd.concat([first, last]), by="variable", windows=None).values) == 2 * 40


def test_many_series_are_explained_independently():
    data = pd.concat([make_table(seed=seed).assign(site=site) for seed, site in enumerate("pq")])
    model = fit_model(data=data, series="site")
    history = data.groupby("site").head(-3)
    future = data.groupby("site").tail(3)
    explanation = model.explain(history, future)
    np.testing.assert_allclose(explanation.forecast, model.predict(history, future)["y"], atol=1e-9)
    single_series = model.explain(history[history.site == "q"], future[future.site == "q"])
    np.testing.assert_allclose(explanation.contributions.loc["q"], single_series.contributions, atol=1e-5)
    origins = feature_ablation(
        fit_model(NonDifferentiableModel, data, series="site"), data, by="variable", windows=4
    ).values.index
    assert list(origins.get_level_values("site")) == ["p", "p", "q", "q"]


def test_contributions_are_measured_from_the_median_and_show_the_clip():
    data = make_table().assign(y=lambda rows: rows.y.abs())
    data.iloc[-HORIZON - 1, 0] = 0.2
    data.iloc[-HORIZON - 5, 2] = 11
    model = fit_model(InteractionModel, data)
    explanation = model.explain(data.iloc[:-3], data.iloc[-3:])

    def forecast_unclipped(table):
        return model.forecast_unclipped(model.make_forecast_windows(table.iloc[:-3], table.iloc[-3:])).ravel()

    medians = {name: model.schema_.median[model.schema_.get_channel_index(name)] for name in ("k", "x")}
    contributions = explanation.contributions
    for name, median in medians.items():
        expected = forecast_unclipped(data) - forecast_unclipped(data.assign(**{name: median}))
        np.testing.assert_allclose(contributions[name], expected, atol=1e-4)
    own_forecast = forecast_unclipped(data.assign(**medians))
    np.testing.assert_allclose(explanation.base, own_forecast.mean(), atol=1e-4)
    np.testing.assert_allclose(contributions["y"], own_forecast - own_forecast.mean(), atol=1e-4)
    assert (contributions["kind"] == 0).all()
    assert contributions[CLIP_LABEL].iloc[0] > 0
    assert explanation.forecast.iloc[0] == pytest.approx(0, abs=1e-9)


def test_average_precision_matches_its_closed_form():
    saliency = pd.DataFrame({"a": [0.4, 0.1], "b": [0.3, 0.2]}, index=[1, 2])
    truth = pd.DataFrame({"b": [True, False], "a": [False, True]}, index=[2, 1])
    scores = average_precision(saliency, truth)
    assert scores["map"] == pytest.approx((1 + 2 / 3) / 2)
    assert scores["chance"] == 0.5
    assert average_precision(saliency * 0 + 1, truth)["map"] == 0.5
    assert average_precision(saliency, truth[["b"]])["map"] == 0.5
    assert average_precision(saliency, pd.Series({1: True, 2: False}))["map"] == 1


def test_faithfulness_matches_its_closed_form():
    model = fit_model()
    data = make_table()
    terms = sorted(compute_expected_effects(model, data, 1).values(), key=abs, reverse=True)
    scores = faithfulness(model, data, shares=[1 / 15, 3 / 15, 1], step=1, windows=1)
    expected = [[abs(sum(terms[1:])), abs(terms[0])], [0, abs(sum(terms))], [0, abs(sum(terms))]]
    np.testing.assert_allclose(scores.loc["own map"], expected, atol=1e-5)
    assert list(scores.index.unique("ranking")) == ["own map", "random ranking", "chance"]


def test_a_uniform_map_scores_as_chance_and_a_true_one_better():
    model = fit_model(NonDifferentiableModel)
    data = make_table()
    ablation = feature_ablation(model, data, by="lag", windows=100)
    rankings = {"uniform": ablation.saliency * 0, "per window": ablation, "mean": ablation.saliency}
    scores = faithfulness(model, data, rankings, shares=0.2, step=1, windows=100).droplevel("share")
    np.testing.assert_allclose(scores.loc["uniform"], scores.loc["chance"], atol=0.25)
    assert scores.sufficiency[["per window", "mean"]].max() < 1e-9
    assert scores.sufficiency["chance"] > 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, data: model.saliency(data, step=0), "step must be"),
        (lambda model, data: model.saliency(data, step=4), "from 1 to 3"),
        (lambda model, data: model.saliency(data, target="x"), "does not forecast 'x'"),
        (lambda model, data: model.saliency(data.iloc[:12]), "horizon=3 more"),
        (lambda model, data: model.saliency(data.drop(columns="x")), "'x'"),
        (lambda model, data: feature_ablation(model, data, by="lags"), "Did you mean 'lag'"),
        (lambda model, data: feature_ablation(model, data, baseline="zero"), "baseline must be"),
        (lambda model, data: feature_ablation(model, data, windows=0), "windows must be"),
        (lambda model, data: integrated_gradients(model, data, points=0), "points must be"),
        (lambda model, data: shaptime(model, data, segments=40), "segments must be"),
        (lambda model, data: faithfulness(model, data, shares=[10, 20]), "at most 1"),
        (lambda model, data: faithfulness(model, data, {"chance": model.saliency(data)}), "other than"),
        (lambda model, data: faithfulness(model, data, model.saliency(data)), "dictionary"),
        (lambda model, data: faithfulness(model, data, {"t": model.saliency(data).T}), "lags by its variables"),
        (lambda model, data: faithfulness(model, data, {"a": shaptime(model, data, windows=1)}), "other windows"),
        (lambda model, data: average_precision(model.saliency(data), model.saliency(data) > 2), "one true cell"),
        (lambda model, data: average_precision(model.saliency(data), pd.Series({99: True})), r"\[99\]"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(call, message):
    with pytest.raises(InputError, match=message):
        call(fit_model(), make_table())
