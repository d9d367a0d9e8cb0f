import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

import conceptscale as cs
from conceptscale.data.batches import Batch
from conceptscale.data.simulated import simulate_air
from conceptscale.errors import InputError
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.experiments.tables import load_published_table
from conceptscale.forecasters.crossscalenet import CrossScaleNet, choose_learning_rate
from conceptscale.models.crossscalenet.cross_patch_attention import VARIANTS
from conceptscale.models.crossscalenet.network import (
    CrossScaleNetwork,
    ReferenceCrossScaleNetwork,
    compute_attention_saliency,
)
from conceptscale.training import seed_global_rng

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")
TINY_PARAMETERS = {"lookback": 20, "horizon": 6, "epochs": 2, "steps_per_epoch": 3, "device": "cpu"}


def make_random_batch(size, lookback, horizon, channels, targets):
    past = torch.randn(size, lookback, channels)
    target = torch.randn(size, horizon, targets)
    return Batch(past, torch.empty(size, horizon, 0), target, torch.arange(size))


@pytest.fixture(scope="module")
def air():
    return simulate_air(rows=400)


@pytest.fixture(scope="module")
def model(air):
    return CrossScaleNet(["pm25", "wind"], known=["direction", "rain"], **TINY_PARAMETERS).fit(air)


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 30), st.integers(1, 5), st.integers(1, 3), st.sampled_from(VARIANTS))
def test_fast_network_equals_the_reference_at_any_size(lookback, horizon, channels, size, variant):
    targets = (channels + 1) // 2
    with seed_global_rng(lookback), torch.no_grad():
        reference = ReferenceCrossScaleNetwork(lookback, horizon, channels, targets, variant).eval()
        for weight in (reference.gain, reference.shift, reference.scale_weights):
            weight += torch.rand_like(weight)
        batch = make_random_batch(size, lookback, horizon, channels, targets)
        forecast, weights = CrossScaleNetwork(reference).eval().forecast_and_attention(batch.past)
        torch.testing.assert_close(forecast, reference(batch), atol=1e-4, rtol=1e-4)
    saliency = compute_attention_saliency(weights, lookback)
    assert saliency.shape == (size, lookback) and (saliency >= 0).all()
    torch.testing.assert_close(saliency.sum(dim=1), torch.ones(size))


@pytest.mark.parametrize("variant", VARIANTS)
def test_fast_network_trains_like_the_reference(variant):
    with seed_global_rng(0):
        reference = ReferenceCrossScaleNetwork(40, 8, 3, 2, variant, dropout=0.0)
        networks = (reference.double(), CrossScaleNetwork(reference).double())
        batch = make_random_batch(6, 40, 8, 3, 2)
    batch = batch._replace(past=batch.past.double())
    sizes = set()
    untrained = reference(batch)
    for network in networks:
        sizes.add(sum(weight.numel() for weight in network.parameters()))
        optimizer = torch.optim.Adam(network.parameters(), 1e-2, eps=1e-6)
        for _ in range(4):
            optimizer.zero_grad()
            (network(batch) - batch.target).square().mean().backward()
            optimizer.step()
    assert len(sizes) == 1 and (reference(batch) - untrained).abs().mean() > 0.1
    torch.testing.assert_close(networks[1](batch), reference(batch), atol=1e-4, rtol=0)


def test_dropout_adds_the_same_noise_to_both_networks():
    with seed_global_rng(0), torch.no_grad():
        reference = ReferenceCrossScaleNetwork(32, 8, 3, 3)
        single_window = make_random_batch(1, 32, 8, 3, 3)
        batch = single_window._replace(past=single_window.past.expand(2000, -1, -1))
        deviations = [network(batch).std(dim=0).mean() for network in (reference, CrossScaleNetwork(reference))]
    assert deviations[0] > 0 and deviations[1] / deviations[0] == pytest.approx(1, abs=0.03)


def test_known_columns_are_read_as_past_ones(model, air):
    assert any("cannot use values known ahead" in note for note in model.notes_)
    history = air.iloc[:-6]
    future = air.iloc[-6:]
    forecast = model.predict(history)
    pd.testing.assert_frame_equal(model.predict(history, future), forecast)
    assert not model.predict(history.assign(rain=history.rain + np.arange(len(history)) % 2)).equals(forecast)
    assert clone(model).known == ["direction", "rain"]


def test_the_map_is_even_over_variables_and_the_same_for_every_step(model, air):
    saliency = model.saliency(air.iloc[-20:])
    assert saliency.shape == (20, 6)
    np.testing.assert_allclose(saliency, np.tile(saliency[["pm25"]], 6), rtol=1e-6)
    pd.testing.assert_frame_equal(model.saliency(air.iloc[-20:], step=None, target="wind"), saliency)


def test_either_target_is_explained(model, air):
    for target, name in {None: "pm25", "wind": "wind"}.items():
        explanation = model.explain(air, target=target)
        np.testing.assert_allclose(explanation.forecast, model.predict(air)[name], atol=1e-9)
        assert explanation.target == explanation.history.name == name and explanation.saliency.shape == (20, 6)


def test_saving_and_refitting(model, air, tmp_path):
    model.save(tmp_path / "model.safetensors")
    loaded = cs.load(tmp_path / "model.safetensors")
    pd.testing.assert_frame_equal(loaded.predict(air), model.predict(air))
    refitted = loaded.refit(air)
    assert refitted.learning_rate_ == model.learning_rate_ and not refitted.predict(air).equals(model.predict(air))
    assert sum("known ahead" in note for note in refitted.notes_) <= 1 and refitted.schema_.known == ()


def test_the_seed_determines_the_fit(air):
    first, repeated, other = (
        CrossScaleNet("pm25", seed=seed, **TINY_PARAMETERS).fit(air).predict(air) for seed in (1, 1, 2)
    )
    assert first.equals(repeated) and not first.equals(other)


def test_the_default_rate_learns_a_small_table():
    days = pd.date_range("2023-01-01", periods=260, freq="D")
    pattern = np.array([10, 12, 11, 13, 20, 30, 25])[days.day_of_week]
    data = pd.DataFrame({"sales": pattern + np.random.default_rng(0).normal(size=260)}, days)
    forecast = (
        CrossScaleNet("sales", lookback=28, horizon=7, epochs=5, device="cpu")
        .fit(data.iloc[:-7])
        .predict(data.iloc[:-7])
    )
    assert np.abs(forecast["sales"] - pattern[-7:]).mean() < 1


@pytest.mark.parametrize(("name", "rate"), [("exchange", 1e-4), ("ETTh1", 1e-4), ("beijing-pm25", 3e-3)])
def test_the_default_rate_is_the_papers_on_its_benchmarks(real_data, name, rate):
    task = load_public_dataset(name)
    assert {
        choose_learning_rate(len(task.train) - task.lookback - horizon + 1, horizon) for horizon in task.horizons
    } == {rate}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variant": "two keys"}, "Did you mean 'two_keys'"),
        ({"learning_rate": 0}, "learning_rate must be"),
        ({"learning_rate": "fast"}, "learning_rate must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"horizon": 5000}, "2,048"),
    ],
)
def test_invalid_parameters_are_named(air, arguments, message):
    with pytest.raises(InputError, match=message):
        CrossScaleNet("pm25", **TINY_PARAMETERS | arguments).fit(air)


def test_published_tables_are_found_or_named():
    assert (
        load_published_table("conceptts", 1).set_index(["dataset", "model"]).mae["beijing/Dingling", "ConceptTS"]
        == 12.25
    )
    with pytest.raises(InputError, match="Table 99 of crossscalenet is not stored"):
        load_published_table("crossscalenet", 99)
