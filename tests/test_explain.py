"""Explanations, interventions and serialization of the concept estimators."""

import json
import subprocess
import sys
from copy import copy
from dataclasses import replace
from typing import get_protocol_members

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import conceptscale as cs
from conceptscale.concepts.evaluation import Segments
from conceptscale.concepts.rules import Calendar, Stat
from conceptscale.data.simulated import KNOWN, TARGET, simulate_air
from conceptscale.explain.components import sum_by_component
from conceptscale.explain.concept_explanation import map_steps_to_segments
from conceptscale.explain.explanation import CLIP_LABEL
from conceptscale.explain.protocol import Explainable, SaliencyExplainable
from conceptscale.forecasters.serialization import read_model

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")

LOOKBACK = 24
HORIZON = 18
ORIGIN = 760
MARKUP = "_<b>$x^$</b> is calm"
CONCEPTS = cs.ConceptSet(
    [
        cs.Concept("calm", Stat("wind") < 2, description=MARKUP),
        cs.Concept("very calm", Stat("wind") < 1.3),
        cs.Concept("rain", Stat("rain") > 0.1),
        cs.Concept("busy factory", Stat("factory", lag=6) > 0.5),
        cs.Concept("daytime", Calendar("hour") >= 8),
        cs.Concept("was smoggy", Stat(TARGET) > 55, "lookback"),
        cs.Concept("was windy", Stat("wind") > 2.5, "lookback_sub_window"),
        cs.Concept("a calm day", Stat("wind") < 2, "forecast_global"),
        cs.Concept("gale", Stat("wind") > 100),
    ]
)
AIR = simulate_air(800).tz_localize("UTC").tz_convert("Asia/Shanghai")
HISTORY = AIR[:ORIGIN]
FUTURE = AIR[ORIGIN : ORIGIN + HORIZON]
WINDOW_SIZES = {"lookback": LOOKBACK, "horizon": HORIZON}
TRAINING_BUDGETS = {"ConceptForecaster": {"steps": 150}, "ConceptTS": {"steps": 8}}


@pytest.fixture(scope="module", params=list(TRAINING_BUDGETS))
def model(request):
    return getattr(cs, request.param)(
        TARGET, KNOWN, concepts=CONCEPTS, **WINDOW_SIZES, **TRAINING_BUDGETS[request.param]
    ).fit(HISTORY)


@pytest.fixture(scope="module")
def panel_model():
    "A model of two series that end at different times, with their histories and futures."
    tables = {"north": simulate_air(500, seed=1), "south": simulate_air(460, seed=2)}
    history, future = (
        pd.concat(table[rows].assign(town=name) for name, table in tables.items())
        for rows in (slice(-HORIZON), slice(-HORIZON, None))
    )
    model = cs.ConceptForecaster(TARGET, KNOWN, series="town", concepts=CONCEPTS, steps=100, **WINDOW_SIZES)
    return model.fit(history), history, future


def assert_close(left, right):
    np.testing.assert_allclose(left, right, rtol=1e-9, atol=1e-9)


@settings(max_examples=8)
@given(origin=st.integers(LOOKBACK, 780), calm=st.none() | st.floats(0, 1))
def test_base_and_contributions_add_up_to_the_forecast(model, origin, calm):
    inputs = (AIR[:origin], AIR[origin:])
    intervention = None if calm is None else {"calm": calm}
    explanation = model.explain(*inputs, intervention)
    forecast = model.predict(*inputs, set_concepts=intervention)[TARGET]
    assert_close(explanation.base + explanation.contributions.sum(axis=1), forecast)
    assert explanation.base.index.equals(forecast.index)
    assert explanation.contributions.index.equals(forecast.index)


def test_the_contributions_sum_to_the_components_and_the_base_is_constant(model):
    explanation = model.explain(HISTORY, FUTURE)
    assert list(model.concepts_) == ["name", "scope", "description", "rule", "positive_rate"]
    assert list(explanation.terms)[: len(model.concepts_)] == list(model.concepts_.name)
    assert "gale" in list(model.dropped_.name)
    assert "wind" in explanation.components
    assert TARGET not in explanation.components
    assert_close(sum_by_component(explanation.contributions, explanation.get_memberships()), explanation.all_components)
    assert_close(explanation.base + explanation.components.sum(axis=1), explanation.forecast)
    assert_close(explanation.base, explanation.base.iloc[0])


def test_a_concept_contributes_only_where_its_rule_holds(model):
    explanation = model.explain(HISTORY, FUTURE)
    labels = model.concept_set_.compute_labels(explanation.windows, model.sub_window_)["forecast"][0]
    segments = Segments.from_scope("forecast", LOOKBACK, HORIZON, model.sub_window_)
    names = [concept.name for concept in model.concept_set_.select_scope("forecast")]
    contributions = explanation.contributions.reindex(columns=names, fill_value=0).to_numpy()
    assert contributions.any()
    assert not contributions[labels[map_steps_to_segments(segments, HORIZON)] == 0].any()


def test_the_clip_at_zero_is_a_separate_contribution(model):
    decode = model.decode_activations
    attribute = model.attribute_forecast
    forecast = model.predict(HISTORY, FUTURE)[TARGET]
    model = copy(model)
    model.clip_target = lambda values: values.clip(min=0)
    shift = forecast.median()
    model.decode_activations = lambda *inputs: decode(*inputs) - shift
    model.attribute_forecast = lambda *inputs: (attribution := attribute(*inputs))._replace(
        base=attribution.base - shift, forecast=None
    )
    explanation = model.explain(HISTORY, FUTURE)
    comparison = model.what_if(HISTORY, FUTURE, {"calm": 0.0})
    assert (explanation.contributions[CLIP_LABEL] > 0).sum() == HORIZON // 2
    assert_close(explanation.forecast, (forecast - shift).clip(lower=0))
    assert_close(comparison.contributions.sum(axis=1), comparison.difference)


def test_the_same_input_gives_the_same_explanation_and_the_future_target_is_not_read(model):
    first = model.explain(HISTORY, FUTURE)
    second = model.explain(HISTORY, FUTURE.assign(**{TARGET: -1.0}))
    pd.testing.assert_frame_equal(first.contributions, second.contributions, check_exact=True)
    pd.testing.assert_frame_equal(first.activations, second.activations, check_exact=True)


def test_activations_cover_the_rows_of_their_scope(model):
    table = model.explain(HISTORY, FUTURE).activations
    assert list(table) == ["concept", "scope", "start", "end", "activation"]
    assert table.activation.between(0, 1).all()
    spans = table.groupby("scope").agg({"start": "min", "end": "max"})
    for scope, span in spans.iterrows():
        rows = HISTORY[-LOOKBACK:] if scope.startswith("lookback") else FUTURE
        assert tuple(span) == (rows.index[0], rows.index[-1])
    assert len(spans) >= 3
    assert str(table.start.dt.tz) == "Asia/Shanghai"


def get_activation(model, intervention, concept="calm"):
    table = model.explain(HISTORY, FUTURE, intervention).activations
    return table[table.concept == concept].set_index("start").activation


def test_each_form_of_a_partial_intervention_sets_the_same_rows(model):
    timestamps = FUTURE.index[4:12]
    forms = [
        (1.0, timestamps[0], timestamps[-1]),
        (True, str(timestamps[0].tz_localize(None)), str(timestamps[-1].tz_localize(None))),
        (1, timestamps[0].tz_localize(None).to_pydatetime(), timestamps[-1].tz_convert("UTC")),
        [(0.0, timestamps[0], timestamps[3]), (1.0, timestamps[0], timestamps[-1])],
        pd.Series(1.0, timestamps).reindex(FUTURE.index),
        pd.Series(True, timestamps.tz_convert("UTC")),
    ]
    original = get_activation(model, None)
    is_set = original.index.isin(timestamps)
    expected = get_activation(model, {"calm": forms[0]})
    assert (expected[is_set] > 0.5).all()
    assert_close(expected[~is_set], original[~is_set])
    for form in forms:
        assert_close(get_activation(model, {"calm": form}), expected)


def test_concepts_on_one_statistic_follow_unless_they_are_set_too(model):
    assert (get_activation(model, {"very calm": 1.0}) > 0.5).all()
    assert (get_activation(model, {"very calm": 1.0, "calm": 0.0}) == 0).all()


@pytest.mark.parametrize(
    ("intervention", "message"),
    [
        ({"clam": 1}, "Did you mean 'calm'"),
        ({"gale": 1}, "was dropped"),
        ({CLIP_LABEL: 1}, "no concept"),
        ({"calm": 1.5}, "from 0 to 1"),
        ({"calm": float("nan")}, "from 0 to 1"),
        ({"calm": "on"}, "from 0 to 1"),
        ({"calm": [1.0] * HORIZON}, "triple"),
        ({"calm": (1.0, 0, 5)}, "not a time"),
        ({"calm": (1.0, "soon", None)}, "Give two times"),
        ({"calm": (1.0, FUTURE.index[5], FUTURE.index[2])}, "miss it"),
        ({"calm": (1.0, None, HISTORY.index[-1])}, "miss it"),
        ({"calm": pd.Series([1.0, 0.0])}, "indexed by time"),
        ({"calm": pd.Series(2.0, FUTURE.index)}, "from 0 to 1"),
        ({"a calm day": (1.0, FUTURE.index[3], None)}, "cannot be set for a part"),
        (["calm"], "maps each concept"),
        ({}, "needs something to change"),
    ],
)
def test_an_invalid_intervention_is_rejected(model, intervention, message):
    with pytest.raises(cs.InputError, match=message):
        model.what_if(HISTORY, FUTURE, intervention)


def test_what_if_returns_both_forecasts_and_attributes_only_changed_concepts(model):
    intervention = {"very calm": 1.0, "rain": (1.0, FUTURE.index[8], None)}
    comparison = model.what_if(HISTORY, FUTURE, intervention)
    assert_close(comparison.before, model.predict(HISTORY, FUTURE)[TARGET])
    assert_close(comparison.after, model.predict(HISTORY, FUTURE, set_concepts=intervention)[TARGET])
    assert_close(comparison.contributions.sum(axis=1), comparison.to_frame().difference)
    changed = ["very calm", "calm", "rain", *(["a calm day"] if model.edits_inputs else [])]
    assert {"very calm", "rain"} <= set(comparison.contributions) <= {*changed, CLIP_LABEL}
    assert "not a causal effect" in repr(comparison)


def test_compare_matches_shared_times_or_else_steps(model):
    later = (AIR[: ORIGIN + 6], AIR[ORIGIN + 6 :])
    earlier = (AIR[:500], AIR[500:])
    forecast = model.predict(HISTORY, FUTURE)[TARGET]
    overlapping = model.compare((HISTORY, FUTURE), model.explain(*later))
    assert_close(overlapping.contributions.sum(axis=1), (model.predict(*later)[TARGET] - forecast).dropna())
    disjoint = model.compare(earlier, (HISTORY, FUTURE))
    assert_close(disjoint.contributions.sum(axis=1), forecast.to_numpy() - model.predict(*earlier)[TARGET].to_numpy())
    assert list(disjoint.difference.index) == list(range(1, HORIZON + 1))
    with pytest.raises(cs.InputError, match="same target"):
        model.compare(replace(model.explain(*later).by_variable(), target="other"), later)


def test_importance_over_one_window_is_that_of_its_explanation(model):
    importance = model.importance(AIR[: ORIGIN + HORIZON], start=FUTURE.index[0])
    expected = model.explain(HISTORY, FUTURE).importance
    np.testing.assert_allclose(importance.table.importance[expected.index], expected, rtol=1e-4, atol=1e-5)
    assert importance.windows == 1
    assert importance.by_variable().sum() == pytest.approx(1)


def test_timing_maps_a_contribution_to_the_rows_that_its_rule_reads(model):
    explanation = model.explain(HISTORY, FUTURE)
    timing = explanation.compute_timing(step=1)
    rows = model.sub_window_
    factory = timing["factory", "busy factory"].dropna()
    assert factory.index.equals(AIR.index[ORIGIN - 6 : ORIGIN - 6 + rows])
    assert_close(timing["factory"].sum(axis=1)[factory.index], explanation.all_components["factory"].iloc[0])
    assert timing[TARGET, "was smoggy"].dropna().index.equals(HISTORY.index[-LOOKBACK:])
    with pytest.raises(cs.InputError, match="from 1 to the horizon"):
        explanation.compute_timing(step=0)


def test_each_series_is_explained_independently(panel_model):
    model, history, future = panel_model
    explanation = model.explain(history, future)
    forecast = model.predict(history, future)
    assert_close(explanation.forecast, forecast[TARGET])
    assert list(explanation.base.index.get_level_values("town")) == list(forecast.town)
    assert list(explanation.activations.town.unique()) == ["north", "south"]
    single_series = model.explain(history[history.town == "south"], future[future.town == "south"])
    expected = single_series.contributions.loc["south"]
    np.testing.assert_allclose(explanation.contributions.loc["south"][expected.columns], expected, atol=1e-3)
    timing = explanation.compute_timing(series="south")
    pd.testing.assert_frame_equal(timing, single_series.compute_timing(), atol=1e-3, check_like=True)


def test_an_intervention_can_target_one_series(panel_model):
    model, history, future = panel_model
    south = future[future.town == "south"].index
    comparison = model.what_if(history, future, {"rain": pd.concat({"south": pd.Series(1.0, south)})})
    assert (comparison.difference["north"] == 0).all()
    assert comparison.difference["south"].mean() < 0
    sliders = model.sliders(history, future, ["rain"], series="south")
    sliders.controls["rain"].slider.value = 1.0
    np.testing.assert_allclose(sliders.after, comparison.after["south"], atol=1e-3)


def test_default_sliders_are_one_for_each_variable_with_the_calendar_last(panel_model):
    model, history, future = panel_model
    names = list(model.sliders(history, future).controls)
    assert len(names) == 5
    assert {"rain", "busy factory", "was smoggy"} < set(names)
    assert names[-1] == "daytime"


def test_names_are_escaped_in_figures_and_html(panel_model):
    model, history, future = panel_model
    future = future.assign(wind=1.6)
    explanation = model.explain(history, future)
    assert MARKUP in "".join(
        text.get_text() for text in explanation.plot("south", top=20, by="concept").legends[0].texts
    )
    for figure in (explanation.plot_activations("south"), explanation.plot_timing(series="south", width=4)):
        assert figure._repr_png_().startswith(b"\x89PNG")
    for result in (explanation, model.what_if(history, future, {"calm": 0}), model.importance(history, windows=2)):
        assert "<b>" not in (html := result._repr_html_())
        assert "&lt;b&gt;$x^$" in html


def test_explanations_import_neither_torch_nor_plotting_libraries():
    code = (
        "import sys\n"
        "from conceptscale.explain import comparison, concept_explanation, explanation, maps, protocol\n"
        "print(sorted({'torch', 'matplotlib', 'seaborn'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", ["ConceptForecaster", "ConceptTS", "CrossScaleNet", "SaliencyForecaster"])
def test_every_estimator_has_the_methods_of_the_model_protocol(name):
    protocol = Explainable if name.startswith("Concept") else SaliencyExplainable
    methods = {member for member in get_protocol_members(protocol) if not member.endswith("_")}
    assert "forecast_unclipped" in methods
    assert methods <= set(dir(getattr(cs, name)))


class CountingProposer:
    key = "sk-never-saved"

    def __init__(self):
        self.call_count = 0

    def propose(self, task):
        self.call_count += 1
        return CONCEPTS


@pytest.mark.parametrize("name", TRAINING_BUDGETS)
def test_the_fitted_concepts_survive_refit_and_saving_and_the_proposer_does_not(name, tmp_path):
    proposer = CountingProposer()
    saliency = pd.DataFrame({"factory": [0.2, 0.8]}, pd.Index([1, 6], name="lag"))
    model = getattr(cs, name)(TARGET, KNOWN, concepts=proposer, saliency=saliency, steps=2, **WINDOW_SIZES).fit(
        AIR[:500]
    )
    refitted = model.refit(HISTORY)
    assert proposer.call_count == 1
    assert refitted.concept_set_.names == model.concept_set_.names

    refitted.save(path := tmp_path / "model")
    loaded = cs.load(path)
    assert b"sk-never" not in path.read_bytes()
    assert json.loads(read_model(path)[0])["parameters"]["concepts"] is None
    assert loaded.concept_set_ == refitted.concept_set_ == loaded.concepts
    assert_close(loaded.explain(HISTORY, FUTURE).contributions, refitted.explain(HISTORY, FUTURE).contributions)
