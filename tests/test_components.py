"""Components, states, text summaries and input edits, on a model whose terms are known exactly."""

import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import conceptscale as cs
from conceptscale.concepts.descriptions import standardize_quantity
from conceptscale.concepts.rules import Calendar, Stat
from conceptscale.explain.components import REMAINDER_LABEL
from conceptscale.explain.explanation import Attribution, Explanation
from conceptscale.forecasters.concept_model import ConceptModel

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")

HORIZON = 14
LINEAR_WEIGHTS = {"heat": 3.0, "promotion": 220.0, "sky=rain": -130.0, "sky=sun": 40.0, "rain": -10.0}


def read_step(channel, **arguments):
    return Stat(channel, **{"span": 1} | arguments)


WEIGHTED_CONCEPTS = [
    (cs.Concept("cold", replace(read_step("heat") < 14, width=2)), 50),
    (cs.Concept("warm", replace(read_step("heat") > 22, width=2)), -30),
    (cs.Concept("hot", replace(read_step("heat") > 30, width=2)), 90),
    (cs.Concept("hot spell", replace(read_step("heat", span=3) > 25, width=1)), 20),
    (cs.Concept("promoted", replace(read_step("promotion") > 0.5, width=0)), 5),
    (cs.Concept("wet sky", replace(read_step("sky=rain") > 0.5, width=0)), 0),
    (cs.Concept("sunny sky", replace(read_step("sky=sun") > 0.5, width=0)), 0),
    (cs.Concept("rain", replace(read_step("rain") > 0, width=0)), -7),
    (cs.Concept("advertised", replace(read_step("advert", lag=3) > 0.5, width=0)), 0),
    (cs.Concept("sultry", (read_step("heat") > 20) & (read_step("rain") > 0), author="a model"), 16),
    (cs.Concept("weekend", replace(Calendar("weekday") >= 5, width=0)), 100),
    (cs.Concept("holiday", replace(Calendar("holiday", country="US") > 0.5, width=0)), -200),
    (cs.Concept("busy", standardize_quantity(read_step("y", lag=7, seasonal=True), "y") > 1), 25),
]


class KnownModel(ConceptModel):
    "Linear terms on the panel, plus weighted activations. A column's linear term goes to its first concept."

    edits_inputs = True

    def _fit_windows(self, train, validation):
        self.sub_window_ = 1
        self.concept_set_ = cs.ConceptSet(concept for concept, _ in WEIGHTED_CONCEPTS)
        self.network_ = pytest.importorskip("torch").nn.Identity()

    def _disable_gradients(self):
        return nullcontext()

    def compute_activations(self, windows):
        return self.concept_set_.compute_activations(windows, 1)

    def attribute_forecast(self, activations, windows):
        terms = activations["forecast"].round(2).astype(float) * [weight for _, weight in WEIGHTED_CONCEPTS]
        steps = np.arange(windows.horizon)[None]
        names = self.concept_set_.names
        for channel, name in zip(LINEAR_WEIGHTS, ["cold", "promoted", "wet sky", "sunny sky", "rain"], strict=True):
            values = windows.read_channel(windows.schema.get_channel_index(channel), steps)
            terms[..., names.index(name)] += LINEAR_WEIGHTS[channel] * values
        adverts = windows.read_channel(windows.schema.get_channel_index("advert"), steps - 3)
        terms[..., names.index("advertised")] += 60 * adverts
        base = np.full(terms.shape[:2], 1000.0)
        return Attribution(base, terms, {"trend": 0 * base + steps})

    def decode_activations(self, activations, windows):
        base, terms, others, _ = self.attribute_forecast(activations, windows)
        return base + terms.sum(axis=-1) + others["trend"]


def generate_table(seed=0):
    days = pd.date_range("2023-01-01", "2023-12-31")
    generator = np.random.default_rng(seed)
    columns = {
        "y": generator.normal(1000, 50, len(days)),
        "heat": generator.normal(20, 7, len(days)),
        "promotion": 1.0 * (generator.random(len(days)) < 0.2),
        "sky": generator.choice(["cloud", "rain", "sun"], len(days), p=[0.5, 0.25, 0.25]),
        "rain": generator.exponential(3, len(days)) * (generator.random(len(days)) < 0.3),
        "advert": 1.0 * (generator.random(len(days)) < 0.2),
        "unused": generator.normal(size=len(days)),
    }
    return pd.DataFrame(columns, days)


TABLE = generate_table()
HISTORY = TABLE[:-HORIZON]
FUTURE = TABLE[-HORIZON:]
KNOWN = list(TABLE.columns[1:])


@pytest.fixture(scope="module")
def model():
    return KnownModel("y", KNOWN, lookback=28, horizon=HORIZON).fit(HISTORY)


def assert_close(left, right):
    np.testing.assert_allclose(left, right, rtol=1e-9, atol=1e-9)


def test_concepts_map_to_columns_seasonalities_holidays_and_autoregression(model):
    components = model.explain(HISTORY, FUTURE).components
    expected = {"trend", "heat", "promotion", "sky", "rain", "advert", "weekly seasonality", "autoregression"}
    assert set(components) == {*expected, "Christmas Day"}
    assert_close(components["Christmas Day"], -200.0 * (FUTURE.index.day == 25))
    assert_close(components["promotion"], 225 * FUTURE.promotion)
    assert_close(1000 + components.sum(axis=1), model.predict(HISTORY, FUTURE).y)


def test_a_concept_on_two_columns_is_divided_equally(model):
    components = model.explain(HISTORY, FUTURE.assign(heat=30.0, rain=9.0)).components
    assert_close(components["rain"], -90 - 7 + 16 / 2)


@settings(max_examples=15, deadline=None)
@given(seed=st.integers(0, 1000))
def test_each_contribution_names_a_state_that_holds(model, seed):
    future = generate_table(seed)[-HORIZON:]
    explanation = model.explain(HISTORY, future)
    conditions = {
        "cold": future.heat < 14,
        "heat between 14 and 22": future.heat.between(14, 22),
        "warm": future.heat.between(22, 30),
        "hot": future.heat > 30,
        "promoted": future.promotion == 1,
        "wet sky": future.sky == "rain",
        "sunny sky": future.sky == "sun",
        "rain": future.rain > 0,
    }
    contributions = explanation.contributions.reindex(columns=list(conditions), fill_value=0)
    pd.testing.assert_frame_equal(contributions != 0, pd.DataFrame(conditions), check_freq=False)
    assert_close(explanation.contributions.sum(axis=1), explanation.components.sum(axis=1))


def test_standardized_thresholds_are_shown_as_their_component(model):
    explanation = model.explain(HISTORY, FUTURE)
    shown = [*explanation.contributions, *explanation.summary(50, by="concept").meaning, explanation.to_text()]
    assert "autoregression" in shown
    assert "busy" not in shown
    assert not re.search(r"\bsd\b|vs usual", " ".join(shown))


def test_a_language_models_name_is_shown_with_its_rule(model):
    explanation = model.explain(HISTORY, FUTURE.assign(heat=30.0, rain=9.0))
    assert [name for name in explanation.contributions if "sultry" in name] == [
        "sultry (heat is above 20 and rain is above 0)"
    ]


def test_a_set_concept_is_the_state_although_its_rule_is_false(model):
    contributions = model.explain(HISTORY, FUTURE, {"weekend": 1}).contributions
    assert_close(contributions["weekend"], 100)


def test_importance_has_swings_and_zero_for_an_unused_column(model):
    importance = model.importance(HISTORY)
    assert_close(importance.table.swing[["promoted", "advertised", "weekend"]], [225, 60, 100])
    assert importance.by_variable()["unused"] == 0
    assert_close([importance.table.share.sum(), importance.by_variable().sum()], 1)


@pytest.mark.parametrize(
    ("set_concepts", "edits"),
    [
        ({"promoted": 1}, {"promotion": 1.0}),
        ({"promoted": 0}, {"promotion": 0.0}),
        ({"wet sky": 1}, {"sky": "rain"}),
        ({"wet sky": 0}, {"sky": FUTURE.sky.replace("rain", "cloud")}),
        ({"rain": 0}, {"rain": 0.0}),
        ({"promoted": 1, "sunny sky": 1}, {"promotion": 1.0, "sky": "sun"}),
        ({"promoted": (1, "2023-12-27", None)}, {"promotion": FUTURE.promotion.mask(FUTURE.index.day >= 27, 1)}),
        ({"advertised": (1, "2023-12-27", "2023-12-27")}, {"advert": FUTURE.advert.mask(FUTURE.index.day == 24, 1)}),
    ],
)
def test_an_intervention_equals_an_edit_of_future(model, set_concepts, edits):
    edited = FUTURE.assign(**edits)
    expected = model.predict(HISTORY, edited).y
    assert not expected.equals(model.predict(HISTORY, FUTURE).y)
    assert_close(model.predict(HISTORY, FUTURE, set_concepts=set_concepts).y, expected)
    for comparison in (model.what_if(HISTORY, FUTURE, set_concepts), model.what_if(HISTORY, FUTURE, edited)):
        assert_close(comparison.after, expected)
        assert_close(comparison.contributions.sum(axis=1), comparison.difference)
        assert "trend" not in comparison.contributions


def read_edited_column(model, set_concepts, column, future=FUTURE):
    windows, _ = model.intervene(model.make_forecast_windows(HISTORY, future), set_concepts)
    return pd.Series(windows.panel.values[-HORIZON:, windows.schema.get_channel_index(column)], future.index)


@settings(max_examples=30, deadline=None)
@given(
    name=st.sampled_from(["cold", "warm", "hot", "hot spell", "rain", "advertised", "promoted"]),
    activation=st.sampled_from([0, 1]),
    first_step=st.integers(0, HORIZON - 1),
)
def test_an_edit_sets_the_concept_within_the_training_range_and_keeps_earlier_steps(
    model, name, activation, first_step
):
    set_concepts = {name: (activation, FUTURE.index[first_step], None)}
    windows, activations = model.intervene(model.make_forecast_windows(HISTORY, FUTURE), set_concepts)
    original = model.make_forecast_windows(HISTORY, FUTURE).panel.values
    is_edited = (windows.panel.values != original) & ~np.isnan(original)
    is_in_range = (windows.panel.values >= model.schema_.low) & (windows.panel.values <= model.schema_.high)
    assert is_in_range[is_edited].all()
    assert ((activations["forecast"][0, first_step:, model.concept_set_.names.index(name)] > 0.5) == activation).all()
    assert (model.what_if(HISTORY, FUTURE, set_concepts).difference[:first_step] == 0).all()


def test_steps_where_the_concept_holds_keep_their_values(model):
    heat = read_edited_column(model, {"warm": 1}, "heat")
    is_warm = FUTURE.heat > 22
    assert 0 < is_warm.sum() < HORIZON
    assert heat[is_warm].equals(FUTURE.heat[is_warm])
    assert (heat > 22).all()


def test_two_thresholds_select_the_band_between_them(model):
    assert read_edited_column(model, {"warm": 1, "hot": 0}, "heat").between(22, 30).all()


def test_a_crisp_threshold_implies_a_typical_value_and_a_missing_value_is_written(model):
    rain = read_edited_column(model, {"rain": 1}, "rain", FUTURE.assign(rain=[np.nan, 0] * (HORIZON // 2)))
    assert rain.between(*HISTORY.rain[HISTORY.rain > 0].quantile([0.2, 0.8])).all()


def test_a_slider_interpolates_a_flag_and_agrees_with_predict(model):
    future = FUTURE.assign(promotion=0.0)
    sliders = model.sliders(HISTORY, future, ["promoted"])
    sliders.controls["promoted"].slider.value = 0.4
    np.testing.assert_allclose(sliders.after - sliders.before, 0.4 * 225, atol=1e-4)
    assert_close(sliders.after, model.predict(HISTORY, future, set_concepts=sliders.set_concepts).y)


def make_wide_explanation(seed, freq="D", scale=1.0, step_count=14, name="a column with a rather long name"):
    generator = np.random.default_rng(seed)
    index = pd.MultiIndex.from_product([["north", "south"], pd.date_range("2024", periods=step_count, freq=freq)])
    values = generator.normal(size=(len(index), 20)) * (generator.random((len(index), 20)) < generator.random(20) ** 3)
    components = pd.DataFrame(scale * values, index, [f"{number} {name}" for number in range(20)])
    return Explanation("y", pd.Series(10 * scale, index), components.assign(y=scale))


@settings(max_examples=40, deadline=None)
@given(
    seed=st.integers(0, 1000),
    freq=st.sampled_from(["s", "h", "D", "W", "MS", "QS", "YS"]),
    scale=st.sampled_from([1e-4, 1, 1e7]),
    step_count=st.sampled_from([1, 2, 14]),
    name=st.sampled_from(["x", "word " * 40]),
)
def test_a_summary_is_short_and_has_no_zero_effect(seed, freq, scale, step_count, name):
    explanation = make_wide_explanation(seed, freq, scale, step_count, name)
    assert explanation.components.shape[1] <= 12
    np.testing.assert_allclose(explanation.base + explanation.components.sum(axis=1), explanation.forecast)
    for text in (explanation.to_text("south"), explanation.to_text(at=explanation.base.index[0][1])):
        assert 0 < len(text.split()) < 120
        assert not re.search(r"\([+-]0(\.0*)?\)|\de[+-]?\d|\by \([+-]", text)


def test_a_remainder_that_is_already_a_column_is_kept_in_the_sum():
    wide = make_wide_explanation(0)
    explanation = Explanation("y", wide.base, wide.components.assign(extra=3.0, another=-2.0))
    assert REMAINDER_LABEL in wide.components
    assert_close(explanation.components.sum(axis=1), explanation.contributions.sum(axis=1))


@pytest.mark.parametrize("at", ["2030-01-01", "soon", 3, ["2024-01-01"]])
def test_a_time_outside_the_horizon_is_rejected(at):
    with pytest.raises(cs.InputError, match="not a time of this forecast"):
        make_wide_explanation(0).to_text(at=at)


def test_the_summary_names_a_holiday_and_the_state_at_one_step(model):
    explanation = model.explain(HISTORY, FUTURE.assign(heat=35.0))
    assert "Christmas Day (-200)" in explanation.to_text()
    assert "Monday 25 December" in explanation.to_text(at="2023-12-25")
    assert explanation.to_text() in " ".join(repr(explanation).split())
