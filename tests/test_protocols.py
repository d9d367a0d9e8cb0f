import numpy as np
import pandas as pd
import pytest
import torch

from conceptscale import InputError
from conceptscale.data.simulated import TARGET, simulate_air
from conceptscale.experiments.protocols import load_public_dataset, score_estimator, score_forecasts, split_dataset
from conceptscale.forecasters.base import Forecaster

# Training rows, validation rows, and test windows at the first horizon.
SPLITS = {
    "beijing/Dingling": (24544, 3507, 6918),
    "ETTh1": (8640, 2880, 2785),
    "ETTm2": (34560, 11520, 11425),
    "weather": (36887, 5270, 10444),
    "exchange": (5311, 760, 1422),
    "beijing-pm25": (25054, 4176, 12516),
    "bike": (12280, 1755, 3486),
}


@pytest.mark.parametrize(("name", "sizes"), SPLITS.items())
def test_splits(real_data, name, sizes):
    dataset = load_public_dataset(name)
    assert (len(dataset.train), len(dataset.validation), len(dataset.get_test_origins(dataset.horizons[0]))) == sizes
    assert dataset.data.index.to_series().diff().nunique() == 1
    assert dataset.data.isna().any(axis=None) == (name == "bike")
    assert (dataset.data == -9999).sum(axis=None) == 81 * (name == "weather")


class LastValue(Forecaster):
    supports_multiple_targets = True

    def _fit_windows(self, train, validation):
        self.network_ = torch.nn.Identity()

    def forecast_unclipped(self, windows):
        last_values = [
            windows.read_channel(target, np.full((1, windows.horizon), -1))
            for target in range(len(self.schema_.targets))
        ]
        return np.stack(last_values, axis=-1)


def test_the_score_is_the_backtests_and_keeps_sentinels_in_its_scale():
    air = simulate_air(600)[[TARGET, "pressure"]]
    air.iloc[10, 1] = -9999
    air.iloc[550, 0] = np.nan
    dataset = split_dataset(air, ["pressure", TARGET], lookback=24, horizons=(6,))
    model = LastValue(**dataset.get_estimator_arguments()).fit(dataset.train, dataset.validation)
    backtest = model.backtest(air, dataset.test_start, stride=2)
    error = backtest["forecast"] - backtest["actual"]
    scaled = error / backtest["target"].map(dataset.train.std(ddof=0))
    scores = score_estimator(model, dataset, stride=2)
    assert (
        scores["windows"] == backtest["origin"].nunique()
        and model.schema_.scale[0] < 20 < dataset.train["pressure"].std()
    )
    assert (scores["mae"], scores["rmse"]) == pytest.approx((error.abs().mean(), np.sqrt((error**2).mean())))
    assert scores["mse_standardised"] == pytest.approx((scaled**2).mean())


def test_interpolated_values_are_scored_separately_and_no_forecast_is_skipped():
    data = pd.DataFrame({"y": [1.0, 5.0] * 50}, pd.date_range("2024", periods=100, freq="h"))
    dataset = split_dataset(data, "y", horizons=(2,), observed=(data["y"] == 1).to_numpy())
    scores = score_forecasts(lambda origins: np.zeros((len(origins), 2)), dataset, 2)
    assert (scores["mae"], scores["mae_observed"]) == (3, 1)
    with pytest.raises(InputError, match="Every test window"):
        score_forecasts(lambda origins: np.full((len(origins), 2), np.nan), dataset, 2)
