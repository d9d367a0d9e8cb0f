"The baselines: agreement with their libraries, absence of leakage, reproducibility and convergence flags."

import os
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from conceptscale.baselines import library as library_networks
from conceptscale.baselines.base import NetworkShape, make_random_batch, suppress_output
from conceptscale.baselines.neural import BASELINES, NETWORKS, make_baseline, to_neuralforecast
from conceptscale.baselines.trees import compute_periodic_features, fit_reference_lightgbm
from conceptscale.data.simulated import KNOWN, TARGET, simulate_air
from conceptscale.errors import InputError
from conceptscale.experiments.crossscalenet import build_accuracy_jobs, measure_dataset_size
from conceptscale.experiments.experiment import Experiment
from conceptscale.experiments.profiles import Profile, read_profile
from conceptscale.experiments.protocols import score_estimator, split_dataset
from conceptscale.experiments.runner import Job
from conceptscale.experiments.tables import NO_DATA, build_horizon_table, load_published_table, use_standardized_errors

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")
DATASET = split_dataset(
    simulate_air(500)[[TARGET, *KNOWN]].select_dtypes("number"), TARGET, KNOWN[:2], lookback=24, horizons=(6,)
)
HISTORY = DATASET.data[:420]
FUTURE = DATASET.data[420:426]
FUTURE_AWARE_MODELS = {"Random Forest", "XGBoost", "LightGBM", "DeepAR", "Informer", "LSTM", "NHITS", "ProtoTS", "TFT"}


def fit_baseline(name, **parameters):
    parameters = DATASET.get_estimator_arguments() | {"steps": 3, "size": "tiny", "batch_size": 8} | parameters
    return make_baseline(name, **parameters).fit(DATASET.train, DATASET.validation)


def test_every_published_baseline_is_registered():
    tables = [("conceptts", 1), ("conceptts", 2), ("conceptts", 7), *(("crossscalenet", n) for n in (4, 5, 6, 7, 8))]
    names = {name for table in tables for name in load_published_table(*table).model}
    assert names - set(BASELINES) == {"ConceptTS", "CrossScaleNet"}


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_is_reproducible_and_reads_only_permitted_inputs(name):
    model = fit_baseline(name)
    start = FUTURE.index[0]
    forecast = model.predict(HISTORY, FUTURE)
    pd.testing.assert_frame_equal(forecast, fit_baseline(name).predict(HISTORY, FUTURE))

    altered = DATASET.data[:426].copy()
    altered.loc[start:, [TARGET, *DATASET.past]] += 100
    altered.iloc[: 420 - 24] += 100
    np.testing.assert_allclose(model.backtest(altered, start=start).forecast, forecast[TARGET], rtol=1e-5)

    shifted_future = FUTURE.assign(
        **{column: FUTURE[column] + 3 * DATASET.train[column].std() for column in DATASET.known}
    )
    assert forecast.equals(model.predict(HISTORY, shifted_future)) == (name not in FUTURE_AWARE_MODELS)

    rows = model.backtest(DATASET.data, start=DATASET.test_start)
    assert score_estimator(model, DATASET)["mae"] == pytest.approx((rows.forecast - rows.actual).abs().mean())


@pytest.mark.parametrize("name", ["NHITS", "TFT"])
def test_the_adapter_matches_the_library_forecast(name):
    model = fit_baseline(name)
    actual = model.forecast_unclipped(model.make_forecast_windows(HISTORY, FUTURE)).ravel()
    forecaster, frames = to_neuralforecast(model, HISTORY, FUTURE)
    with suppress_output():
        expected = forecaster.predict(**frames)[name] * model.schema_.scale[0] + model.schema_.center[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert not sys.modules["ray"].is_initialized()


@pytest.mark.parametrize("name", sorted(set(NETWORKS) - {"ProtoTS"}))
def test_multiple_targets_with_missing_values_give_finite_gradients(name):
    shape = NetworkShape(lookback=16, horizon=20, channel_count=4, target_count=2, known_count=1, scaling="window")
    network = NETWORKS[name].build(shape)
    batch = make_random_batch(shape)
    batch.target[0, 3:9] = torch.nan
    batch.past[..., 3] = 1.0
    network.compute_loss(batch, "mse").backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters() if weight.grad is not None)
    assert network.eval()(batch).shape == (4, 20, 2)


def test_chunking_preserves_the_order_of_targets(monkeypatch):
    shape = NetworkShape(lookback=16, horizon=4, channel_count=7, target_count=5, known_count=1)
    network = NETWORKS["TFT"].build(shape).eval()
    batch = make_random_batch(shape)
    unchunked = network(batch)
    attention = network.compute_attention(batch, None, 3)
    single_target = batch._replace(past=batch.past[..., [3, 5, 6]], target=batch.target[..., [3]])
    torch.testing.assert_close(network(single_target), unchunked[..., [3]])
    monkeypatch.setattr(library_networks, "MAX_SERIES_PER_CALL", 3)
    torch.testing.assert_close((network(batch), network.compute_attention(batch, None, 3)), (unchunked, attention))
    monkeypatch.setattr(library_networks, "MIN_TARGETS_PER_STEP", 2)
    assert network.compute_loss(batch, "mae").isfinite()


def test_deepar_inference_matches_teacher_forcing():
    shape = NetworkShape(lookback=12, horizon=5, channel_count=4, known_count=2)
    network = NETWORKS["DeepAR"].build(shape).eval()
    batch = make_random_batch(shape)
    forecast = network(batch)
    teacher_forced = network.predict_distribution(
        network.make_inputs(batch), torch.cat([batch.past[..., :1], forecast[:, :-1]], dim=1), 0
    )
    torch.testing.assert_close(teacher_forced[..., 1:2], forecast)


@pytest.mark.parametrize("name", ["PatchTST", "iTransformer", "TFT"])
def test_an_attention_map_sums_to_one_and_leaves_no_hook(name):
    model = fit_baseline(name)
    saliency = model.saliency(DATASET.data[:40])
    assert saliency.to_numpy().sum() == pytest.approx(1) and (saliency >= 0).all(axis=None)
    assert not any(module._forward_hooks for module in model.network_.modules())


def test_the_best_weights_are_restored_and_a_short_plateau_is_not_convergence():
    model = fit_baseline("NHITS", steps=400, check_every=10, patience=2, learning_rate=0.05)
    errors = model.history_.validation_error
    assert not model.converged_ and model.steps_ < 400 and errors.iloc[-1] > errors.min()
    rows = model.backtest(pd.concat([DATASET.train, DATASET.validation]), start=DATASET.validation.index[0])
    assert (rows.forecast - rows.actual).abs().mean() / model.schema_.scale[0] == pytest.approx(errors.min(), rel=1e-4)
    assert fit_baseline("DLinear", steps=3000, check_every=250, patience=4, learning_rate=0.05).converged_


def test_early_stopping_waits_for_the_minimum_number_of_windows():
    parameters = {"steps": 400, "check_every": 10, "patience": 1, "learning_rate": 0.05}
    step_count = fit_baseline("DLinear", **parameters).steps_
    min_windows = 8 * (step_count + 50)
    assert step_count + 50 <= fit_baseline("DLinear", **parameters, min_windows=min_windows).steps_ < 400
    with pytest.raises(InputError, match="min_windows must be an integer from 0"):
        fit_baseline("DLinear", min_windows=-1)


@pytest.mark.parametrize("name", ["LightGBM", "XGBoost"])
def test_a_booster_converges_only_before_its_step_limit(name):
    assert fit_baseline(name, steps=2000).converged_
    assert not fit_baseline(name, steps=20).converged_


def test_periodic_features_exclude_the_target_from_the_origin_on():
    air = simulate_air(600)
    altered = air.assign(**{TARGET: air[TARGET].where(np.arange(600) < 400, 0)})
    expected, actual = (
        compute_periodic_features(data, TARGET, ["wind"], np.array([400]), 24) for data in (air, altered)
    )
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("feature_set", "message"), [("periodic", "at most 24, not 48"), ("lags", "feature_set must be")]
)
def test_the_reference_fit_rejects_an_invalid_feature_set(feature_set, message):
    split = {"train_row_count": 300, "validation_row_count": 100, "lookback": 168, "horizon": 48}
    with pytest.raises(InputError, match=message):
        fit_reference_lightgbm(DATASET.data, TARGET, DATASET.known, **split, feature_set=feature_set)


def test_fitting_preserves_global_state(capsys):
    def get_global_state():
        numpy_state = np.random.get_state()[1].tobytes()
        return random.getstate(), numpy_state, torch.get_rng_state().tolist(), dict(os.environ)

    fit_baseline("Informer")  # the first import may set variables of the libraries' own
    before = get_global_state()
    fit_baseline("Informer", seed=1).predict(HISTORY, FUTURE)
    assert get_global_state() == before
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("NHits", {}, "Did you mean 'NHITS'"),
        ("TFT", {"size": "huge"}, "size must be"),
        ("TFT", {"steps": 0}, "steps must be"),
        ("TFT", {"scaling": "robust"}, "scaling must be"),
        ("TimeMixer", {"lookback": 25}, "must be even"),
        ("XGBoost", {"target": [TARGET, *DATASET.past], "past": None}, "one target"),
    ],
)
def test_invalid_parameters_raise_input_error(name, parameters, message):
    with pytest.raises(InputError, match=message):
        fit_baseline(name, **parameters)


def test_pems_results_are_computed_once_the_file_exists(tmp_path: Path, monkeypatch):
    monkeypatch.setenv("CONCEPTSCALE_DATA", str(tmp_path))
    values = read_profile("smoke").values | {"generated": False, "never_download": ["*"]}

    def build_table():
        experiment = Experiment("crossscalenet", "smoke", out=str(tmp_path / "out"))
        experiment.profile = Profile("test", values)
        jobs = [
            *build_accuracy_jobs(experiment.profile, ["LMSAutoTSF"], ["PEMS08"], [12, 24, 48]),
            Job(measure_dataset_size, "PEMS08", {}),
        ]
        runs = use_standardized_errors(experiment.run(jobs))
        experiment.finish()
        results = build_horizon_table(runs[:-1], [12, 24, 48], load_published_table("crossscalenet", 7)).query(
            "dataset == 'PEMS08'"
        )
        return results, runs.iloc[-1]

    assert set(build_table()[0].status) == {NO_DATA}
    np.savez(tmp_path / "PEMS08.npz", data=np.random.default_rng(0).gamma(9, 20, (600, 3, 3)))
    results, size = build_table()
    model_rows = results.query("model == 'CrossScaleNet' and metric == 'mse'").set_index("horizon")
    assert (
        model_rows.ours["mean"] == pytest.approx(model_rows.ours[[12, 24, 48]].mean())
        and model_rows.difference.notna().all()
    )
    assert (size.variables, size.step_minutes) == (3, 5)
