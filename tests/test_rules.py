"Rules: evaluation against a reference, serialization, validation and interventions."

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import conceptscale as cs
from conceptscale.concepts.descriptions import describe_rule
from conceptscale.concepts.evaluation import Evaluator, Segments
from conceptscale.concepts.interventions import apply_interventions
from conceptscale.concepts.rules import (
    SCOPES,
    AllOf,
    AnyOf,
    Calendar,
    Compare,
    Constant,
    Not,
    Stat,
    deserialize_rule,
    serialize_rule,
)
from conceptscale.concepts.sets import Concept, ConceptSet, validate_concepts
from conceptscale.data.schema import Schema
from conceptscale.data.windows import make_backtest_windows

LOOKBACK = 12
HORIZON = 7
REDUCTIONS = {"mean": np.mean, "max": np.max, "std": np.std, "volume": np.sum}


def make_frame_with_missing_values():
    generator = np.random.default_rng(0)
    values = generator.integers(0, 9, (70, 3)).astype(float)
    values[generator.random(values.shape) < 0.25] = np.nan
    values[30:46, 1] = np.nan
    return pd.DataFrame(values, pd.date_range("2024-01-01", periods=70, freq="h"), ["y", "known", "past"])


FRAME = make_frame_with_missing_values()
SCHEMA = Schema.fit(FRAME, "y", ["known"], None, None)
WINDOWS = make_backtest_windows(FRAME, SCHEMA, LOOKBACK, HORIZON)


@st.composite
def draw_stat(draw):
    seasonal = draw(st.booleans())
    return Stat(
        draw(st.sampled_from(["y", "known", "past"])),
        draw(st.sampled_from(list(REDUCTIONS))),
        lag=draw(st.integers(1 if seasonal else -3, 14)),
        span=draw(st.none() | st.integers(1, 5)),
        every=draw(st.integers(1, 3)),
        seasonal=seasonal,
    )


comparisons = st.builds(
    Compare,
    st.sampled_from(["<", "<=", ">", ">=", "=="]),
    draw_stat() | st.builds(Calendar, st.sampled_from(["hour", "weekday", "season", "position"])),
    st.builds(Constant, st.integers(0, 8).map(float)),
    st.sampled_from([None, 0.0, 0.3, 1e6]),
)
rules = st.recursive(
    comparisons,
    lambda inner: (
        st.builds(Not, inner) | st.builds(AllOf, st.tuples(inner, inner)) | st.builds(AnyOf, st.tuples(inner, inner))
    ),
    max_leaves=4,
)


def compute_reference_value(stat, origin, end, length):
    "The value of `stat` on one segment, computed from its window alone."
    visible = FRAME[stat.channel].iloc[origin - LOOKBACK : origin + (HORIZON if stat.channel == "known" else 0)]
    observed = visible.iloc[:LOOKBACK].dropna()
    filled = visible.ffill().fillna(observed.iloc[0] if len(observed) else FRAME[stat.channel].median()).to_numpy()
    last = end - stat.lag
    while stat.seasonal and last >= 0:
        last -= stat.lag
    rows = LOOKBACK + last - stat.every * np.arange(stat.span or length)
    return REDUCTIONS[stat.statistic](filled[rows]) if rows.min() >= 0 and rows.max() < len(filled) else np.nan


@given(draw_stat(), st.sampled_from(SCOPES), st.sampled_from([1, 3]))
def test_a_statistic_reads_only_its_own_window(stat, scope, sub_window):
    segments = Segments.from_scope(scope, LOOKBACK, HORIZON, sub_window)
    windows = WINDOWS[::3]
    expected = [
        [compute_reference_value(stat, origin, end, segments.length) for end in segments.ends]
        for origin in windows.origins
    ]
    np.testing.assert_allclose(Evaluator(windows, segments).compute_value(stat), expected, atol=1e-12)


@given(st.lists(comparisons, min_size=1, max_size=6), st.sampled_from(SCOPES), st.integers(0, len(WINDOWS) - 1))
def test_batched_margins_on_one_window_equal_single_margins_on_many(sampled_rules, scope, window_index):
    segments = Segments.from_scope(scope, LOOKBACK, HORIZON, 3)
    expected = [Evaluator(WINDOWS, segments).compute_margin(rule)[window_index] for rule in sampled_rules]
    np.testing.assert_array_equal(
        Evaluator(WINDOWS[window_index], segments).compute_margins(sampled_rules)[:, 0], expected
    )


def compute_reference_labels(rule, evaluator):
    if isinstance(rule, Compare):
        left = evaluator.compute_value(rule.left)
        right = rule.right.value
        holds = {"<": left < right, "<=": left <= right, ">": left > right, ">=": left >= right, "==": left == right}
        return np.where(np.isnan(left), np.nan, holds[rule.op])
    if isinstance(rule, Not):
        return 1 - compute_reference_labels(rule.rule, evaluator)
    return (np.min if isinstance(rule, AllOf) else np.max)(
        [compute_reference_labels(part, evaluator) for part in rule.rules], axis=0
    )


@given(rules, st.sampled_from(SCOPES))
def test_an_activation_is_above_a_half_exactly_when_its_rule_holds(rule, scope):
    expected = compute_reference_labels(rule, Evaluator(WINDOWS, Segments.from_scope(scope, LOOKBACK, HORIZON, 3)))
    activation = ConceptSet([Concept("it", rule, scope)]).compute_activations(WINDOWS, 3)[scope][..., 0]
    np.testing.assert_array_equal(np.sign(activation - 0.5), np.nan_to_num(2 * expected - 1))


@given(rules, st.sampled_from(SCOPES))
def test_every_rule_round_trips_through_json_and_has_a_description(rule, scope):
    assert deserialize_rule(json.loads(json.dumps(serialize_rule(rule)))) == rule
    assert " is " in describe_rule(rule, scope, SCHEMA)


@pytest.mark.parametrize(
    ("rule", "scope"),
    [
        (Stat("y") > 4, "forecast"),
        (Stat("past", "max") > 4, "forecast_global"),
        (Stat("y", lag=2) > 4, "forecast_global"),
        (Stat("y", lag=-1) > 4, "lookback"),
        (Stat("known", "correlation", other="y") > 0, "forecast"),
        ((Stat("known") > 4) | (Stat("known") - Stat("y") > 0), "forecast"),
    ],
)
def test_a_rule_that_reads_the_unknown_future_is_dropped_with_its_reason(rule, scope):
    validated = validate_concepts(ConceptSet([Concept("leak", rule, scope)]), WINDOWS, 3)
    assert not len(validated) and "at or after the origin" in validated.dropped[0].reason
    with pytest.raises(cs.InputError, match="'leak' was dropped"):
        validated["leak"]


def test_appendix_g_files_load_and_duplicate_names_get_their_scope(tmp_path):
    entry = {"id": 0, "name": "cold", "description": "", "category": "weather"}
    source = "def matches(seg):\n    return seg.get('{}', {{}}).get('known', {{}}).get('mean', 0) < 3"
    lists = {
        "lookback_concepts": [entry | {"function": source.format("lookback_stats")}],
        "forecast_concepts": [entry | {"function": source.format("stats")}],
    }
    (path := tmp_path / "set.json").write_text(json.dumps(lists), encoding="utf-8-sig")
    loaded = ConceptSet.from_json(path)
    assert loaded.names == ["cold", "cold_forecast"] and loaded["cold_forecast"].rule == (Stat("known") < 3)
    validated = validate_concepts(loaded.add("never", "known > 99"), WINDOWS, 3)
    validated.to_json(path)
    assert ConceptSet.from_json(path) == validated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"forecast_concepts": [', "JSON"),
        ("[]", "not a concept set"),
        ('{"format_version": 2, "forecast_concepts": []}', "Upgrade"),
        ('{"forecast_concepts": [], "lookbak_concepts": []}', "lookback_concepts"),
        ('{"forecast_concepts": [3]}', "needs a name"),
        ('{"forecast_concepts": [{"name": "a"}]}', "'a' needs a condition"),
        ('{"forecast_concepts": [{"name": "a", "function": "import os"}]}', "Concept 'a'"),
        ('{"forecast_concepts": [{"name": "a", "rule": {"kind": "Stat", "colour": 1}}]}', "Concept 'a'"),
        ('{"forecast_concepts": [], "dropped": [1]}', "malformed"),
    ],
)
def test_a_malformed_file_is_rejected_with_its_cause(tmp_path, text, message):
    (tmp_path / "set.json").write_text(text)
    with pytest.raises(cs.InputError, match=message):
        ConceptSet.from_json(tmp_path / "set.json")


def test_a_deep_rule_is_rejected():
    data = serialize_rule(Stat("y") > 1)
    for _ in range(60):
        data = {"kind": "Not", "rule": data}
    with pytest.raises(cs.InputError, match="nested"):
        deserialize_rule(data)


THRESHOLD_CONCEPTS = ConceptSet(
    Concept(f"{op} {threshold}", Compare(op, Stat("known"), Constant(threshold), width))
    for op, threshold, width in [("<", 1.5, 0.4), ("<", 3.5, 1.0), (">", 4.5, 0.0), (">", 6.5, 0.7)]
)


@given(st.sampled_from(THRESHOLD_CONCEPTS.names), st.floats(0, 1))
def test_an_intervention_keeps_thresholds_consistent(name, value):
    intervened = apply_interventions(
        THRESHOLD_CONCEPTS, THRESHOLD_CONCEPTS.compute_activations(WINDOWS, 1), {name: value}
    )["forecast"]
    np.testing.assert_allclose(intervened[..., THRESHOLD_CONCEPTS.names.index(name)], value, atol=1e-7)
    possible = {(1, 1, 0, 0), (0, 1, 0, 0), (0, 0, 0, 0), (0, 0, 1, 0), (0, 0, 1, 1)}
    assert {tuple(row) for row in (intervened > 0.5).reshape(-1, 4).astype(int).tolist()} <= possible


def test_setting_a_concept_to_its_own_value_changes_nothing():
    current = THRESHOLD_CONCEPTS.compute_activations(WINDOWS, 1)
    np.testing.assert_array_equal(
        apply_interventions(THRESHOLD_CONCEPTS, current, {"< 3.5": current["forecast"][..., 1]})["forecast"],
        current["forecast"],
    )


def test_activating_one_category_deactivates_the_others():
    skies = ConceptSet(Concept(sky, replace(Stat(f"sky={sky}") > 0.5, width=0.0)) for sky in ("clear", "rain"))
    clear_day = {"forecast": np.array([[[1.0, 0.0]]], dtype=np.float32)}
    assert apply_interventions(skies, clear_day, {"rain": 1})["forecast"].round().tolist() == [[[0, 1]]]
