import numpy as np
import pandas as pd
import pytest

import conceptscale as cs
from conceptscale.concepts.recorded import beijing_concepts
from conceptscale.data import simulated
from conceptscale.data.synthetic import syn
from conceptscale.data.windows import split_by_time
from conceptscale.experiments.protocols import load_public_dataset, score_estimator
from conceptscale.metrics import compute_mae

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")


def make_hourly_frame(**columns):
    table = pd.DataFrame(columns)
    return table.set_axis(pd.date_range("2021-01-04", periods=len(table), freq="h"))


def compute_test_mae(model, data, start, stride=5):
    rows = model.backtest(data, start, stride)
    return compute_mae(rows["actual"], rows["forecast"])


def make_growing_series(rows=2400):
    hours = np.arange(rows)
    noise = np.random.default_rng(0).normal(0, 0.02, rows)
    return make_hourly_frame(sales=(50 + hours / 8) * (1 + 0.4 * np.sin(hours * np.pi / 12) + noise))


@pytest.fixture(scope="module")
def air():
    data = simulated.simulate_air()
    return data, cs.ConceptForecaster(simulated.TARGET, simulated.KNOWN, lookback=72, horizon=24).fit(data[:3200])


@pytest.fixture(scope="module")
def sales():
    data = make_growing_series()
    return data, cs.ConceptForecaster("sales", lookback=96, horizon=24).fit(data[:1400])


def test_the_known_columns_change_the_contributions_and_not_the_base(air):
    data, model = air
    history = data[:3300]
    future = data[3300:3324]
    other = future.copy()
    other[simulated.KNOWN] = data[simulated.KNOWN][3811:3835].set_axis(future.index)
    first, second = (model.explain(history, rows) for rows in (future, other))
    assert not np.allclose(first.forecast, second.forecast, rtol=0.01)
    np.testing.assert_allclose(first.base, second.base)


def test_a_level_that_leaves_the_training_range_is_followed_and_shown(sales):
    data, model = sales
    assert compute_test_mae(model, data, data.index[2000]) < 0.03 * data["sales"][2000:].mean()
    explanation = model.explain(data)
    assert explanation.base.mean() > model.schema_.center[0] + 100
    np.testing.assert_allclose(explanation.base + explanation.contributions.sum(axis=1), model.predict(data)["sales"])


def test_the_leading_concepts_are_about_the_true_covariates(air):
    data, model = air
    leading = " | ".join(model.importance(data).table.index[:15])
    assert "wind" in leading and f"factory {simulated.FACTORY_DELAY} hours earlier" in leading
    assert not any(name in leading for name in np.atleast_1d(simulated.IRRELEVANT))


def test_concepts_are_few_named_and_neither_rare_nor_constant(air):
    concepts = air[1].concepts_
    assert list(concepts.columns) == ["name", "scope", "description", "rule", "positive_rate"]
    assert len(concepts) <= 100 and concepts["name"].is_unique and concepts["positive_rate"].between(0.02, 0.9).all()


def test_the_same_input_gives_the_same_explanation(air):
    data, model = air
    first, second = (model.explain(data[:3500], data[3500:3524]).contributions for _ in range(2))
    pd.testing.assert_frame_equal(first, second, check_exact=True)


def test_a_concept_that_is_undefined_at_a_step_contributes_nothing_there():
    inflow = np.random.default_rng(1).normal(size=1500)
    data = make_hourly_frame(level=np.roll(inflow, 5), inflow=inflow)
    model = cs.ConceptForecaster(
        "level", lookback=24, horizon=12, concepts=cs.Concept("surge", "mean('inflow', lag=5) > 0")
    )
    surge = model.fit(data).explain(data).contributions["surge"]
    assert (surge[5:] == 0).all() and np.corrcoef(surge[:5], inflow[-5:])[0, 1] > 0.8


def test_delayed_covariates_are_found_by_the_screen():
    data = syn(6, rows=5000).data
    model = cs.ConceptForecaster("y", lookback=96, horizon=24).fit(data[:4000])
    assert compute_test_mae(model, data, data.index[4000]) < 0.25
    assert all(name.startswith(("mean x0 4", "mean x2 4")) for name in model.importance(data).table.index[:3])


def test_a_given_saliency_map_proposes_its_own_delay():
    generator = np.random.default_rng(2)
    inflow = generator.normal(size=2000)
    data = make_hourly_frame(level=np.roll(inflow, 37) + np.roll(inflow, 50), inflow=inflow)
    saliency_map = pd.DataFrame({"inflow": (np.arange(1, 73) == 37) * 1.0}, index=range(1, 73))
    names = " | ".join(
        cs.ConceptForecaster("level", lookback=72, horizon=12, saliency=saliency_map).fit(data).concepts_["name"]
    )
    assert "inflow 37 hours earlier" in names and "50 hours" not in names


def test_a_cycle_that_no_calendar_has_is_found():
    generator = np.random.default_rng(3)
    data = make_hourly_frame(flow=np.resize(generator.normal(size=17), 2000) + generator.normal(0, 0.1, 2000))
    model = cs.ConceptForecaster("flow", lookback=72, horizon=24).fit(data[:1600])
    assert compute_test_mae(model, data, data.index[1600]) < 0.15


def test_holidays_come_from_the_country():
    import holidays

    days = pd.date_range("2018-01-01", "2023-12-31")
    closed = np.array([day in holidays.country_holidays("US", years=day.year) for day in days])
    visits = 100 - 60 * closed + np.random.default_rng(4).normal(0, 3, len(days))
    data = pd.DataFrame({"visits": visits}, index=days)
    forecast = (
        cs.ConceptForecaster("visits", country="US").fit(data[:"2023-06-30"]).predict(data[:"2023-06-30"])["visits"]
    )
    assert forecast["2023-07-04"] < 55 and forecast.drop("2023-07-04").min() > 90
    with pytest.raises(cs.InputError, match="Narnia"):
        cs.ConceptForecaster("visits", country="Narnia").fit(data)


def test_five_years_of_months_are_enough_to_learn_the_year():
    months = np.arange(72)
    values = 100 + months + 25 * np.sin(months * np.pi / 6) + np.random.default_rng(5).normal(0, 2, 72)
    data = pd.DataFrame({"sales": values}, index=pd.date_range("2015-01-01", periods=72, freq="MS"))
    forecast = cs.ConceptForecaster("sales").fit(data[:60]).predict(data[:60])["sales"]
    assert (forecast - data["sales"]).abs().mean() < 6


def test_a_random_walk_is_forecast_about_as_well_as_by_its_last_value():
    data = make_hourly_frame(price=100 + np.random.default_rng(6).normal(size=3000).cumsum())
    rows = cs.ConceptForecaster("price", lookback=48, horizon=12).fit(data[:2200]).backtest(data, data.index[2200])
    last = data["price"].shift().reindex(rows["origin"]).to_numpy()
    assert compute_mae(rows["actual"], rows["forecast"]) < 1.05 * compute_mae(rows["actual"], last)


def test_one_model_forecasts_series_of_very_different_size_and_a_new_one():
    generator = np.random.default_rng(7)
    hours = np.arange(700)

    def make_shop(name, size):
        sales = size * (1 + 0.5 * np.sin(hours * np.pi / 12) + generator.normal(0, 0.03, 700))
        return make_hourly_frame(y=sales).rename_axis("ds").reset_index().assign(unique_id=name)

    shops = pd.concat([make_shop(f"shop {power}", 10.0**power) for power in range(5)])
    model = cs.ConceptForecaster("y", series="unique_id", lookback=72, horizon=24).fit(shops)
    rows = model.backtest(pd.concat([shops, make_shop("new", 3e7)]), shops.ds.iloc[72], stride=50)
    errors = (rows["forecast"] - rows["actual"]).abs().groupby(rows["unique_id"]).mean()
    assert (errors / rows.groupby("unique_id")["actual"].mean() < 0.04).all() and len(errors) == 6


def test_a_station_beats_the_best_published_model(real_data):
    task = load_public_dataset("beijing/Aotizhongxin")
    model = cs.ConceptForecaster(**task.get_estimator_arguments()).fit(task.train, task.validation)
    assert score_estimator(model, task, stride=7)["mae"] < 12.34


def test_the_recorded_concepts_are_used_in_all_four_scopes(real_data):
    task = load_public_dataset("beijing/Aotizhongxin")
    train, validation, _ = split_by_time(task.data[:9000])
    model = cs.ConceptForecaster(**task.get_estimator_arguments(), concepts=beijing_concepts(), steps=100).fit(
        train, validation
    )
    explanation = model.explain(train, validation)
    assert explanation.activations["scope"].nunique() == 4
    np.testing.assert_allclose(
        explanation.base + explanation.contributions.sum(axis=1), model.predict(train, validation)["PM2.5"]
    )


def test_a_yearly_cycle_in_three_noisy_years_of_days_is_kept():
    days = pd.date_range("2010", "2013-12-31")
    season = 10 + np.sin(days.day_of_year / 58.1) + (days.month == 12)
    data = pd.DataFrame({"y": season + np.random.default_rng(0).normal(size=len(days))}, days)
    model = cs.ConceptForecaster("y").fit(data[:"2012"])
    assert model.explain(data[:"2012-12-10"]).components["yearly seasonality"].abs().max() > 0.2
    assert compute_test_mae(model, data, "2013", 1) < 1.1 * np.sqrt(2 / np.pi)


@pytest.mark.parametrize("strength", [0.2, 2])
def test_a_column_without_an_effect_gets_no_concept(strength):
    covariate, spare, noise = np.random.default_rng(0).normal(size=(3, 3000))
    data = make_hourly_frame(covariate=covariate, spare=spare, y=strength * covariate + noise)
    names = cs.ConceptForecaster("y", known="covariate", lookback=48, horizon=4).fit(data).concepts_["name"]
    assert names.str.contains("covariate").any() and not names.str.contains("spare").any()


def test_of_two_categories_the_rarer_one_names_the_concept():
    generator = np.random.default_rng(0)
    offer = generator.random(1500) < 0.08
    data = make_hourly_frame(offer=np.where(offer, "yes", "no"), y=10 + 5 * offer + generator.normal(size=1500))
    model = cs.ConceptForecaster("y", known="offer", lookback=24, horizon=6).fit(data)
    assert [name for name in model.concepts_["name"] if "offer" in name] == ["offer is yes"]
