"""The proposers' parameters, and the structured mode's thresholds and name check."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import conceptscale as cs
from conceptscale.data.simulated import KNOWN, simulate_air
from conceptscale.proposers.structured import COMPARISONS, PERCENTILES, RuleChoice, find_threshold, is_name_consistent

DESCRIPTIONS = {"PM2.5": "fine particles", "WSPM": "wind speed, m/s", "RAIN": "", "wd=north": "", "wd=south": ""}


def test_proposers_do_not_import_torch_or_openai():
    program = "import sys, conceptscale.proposers.llm; print({'torch', 'openai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_nested_parameters_change_a_clone_and_not_the_original():
    original = cs.ConceptForecaster("pm25", KNOWN, lookback=24, horizon=8, steps=2, concepts=cs.OfflineProposer())
    model = clone(original).set_params(concepts__max_concepts=3)
    assert 1 <= len(model.fit(simulate_air(400)).concepts_) <= 3
    assert original.get_params()["concepts__max_concepts"] == 100
    model.set_params(concepts=cs.LLMProposer("a model"), concepts__mode="structured")
    assert clone(model).concepts.mode == "structured"


@pytest.mark.parametrize("max_concepts", [0, 1001, 2.5, True])
def test_an_invalid_max_concepts_is_rejected(max_concepts):
    model = cs.ConceptForecaster("pm25", lookback=24, horizon=8, concepts=cs.OfflineProposer(max_concepts))
    with pytest.raises(cs.InputError, match="max_concepts"):
        model.fit(simulate_air(300))


@given(
    st.lists(st.integers(-20, 20), min_size=1, max_size=400),
    st.sampled_from([1e-9, 1.0, 1e12]),
    st.sampled_from(list(COMPARISONS)),
    st.sampled_from(PERCENTILES),
)
def test_a_threshold_has_a_usable_positive_rate(values, scale, comparison, percentile):
    ordered = np.sort(values) * scale
    signs = {"above": 1, "below": -1}
    threshold = find_threshold(ordered, comparison, percentile)
    if threshold is None:
        rates = [np.mean(signs[comparison] * (ordered - value) > 0) for value in ordered]
        assert not any(0.031 < rate < 0.879 for rate in rates)
    else:
        assert 0.02 <= np.mean(signs[comparison] * (ordered - threshold) > 0) <= 0.9


@pytest.mark.parametrize(
    ("name", "channel", "rule", "threshold", "expected"),
    [
        ("Low wind", "WSPM", ("mean", "below", 10), 0.5, True),
        ("Stagnant air", "WSPM", ("maximum", "below", 25), 1, True),
        ("High PM2.5", "PM2.5", ("mean", "above", 90), 200, True),
        ("No rain", "RAIN", ("mean", "below", 50), 0.1, True),
        ("Steady wind", "WSPM", ("variability", "below", 25), 0.2, True),
        ("Falling wind", "WSPM", ("change", "below", 10), -1, True),
        ("From north", "wd=north", ("mean", "above", 75), 0.5, True),
        ("From south", "wd=north", ("mean", "above", 75), 0.5, False),
        ("Low PM2.5", "WSPM", ("mean", "below", 10), 0.5, False),
        ("Low fine particles", "WSPM", ("mean", "below", 10), 0.5, False),
        ("HighWind", "WSPM", ("mean", "below", 10), 0.5, False),
        ("Not windy", "WSPM", ("mean", "above", 90), 4, False),
        ("Wind above 9", "WSPM", ("mean", "above", 90), 4, False),
        ("High wind", "WSPM", ("mean", "above", 10), 0.5, False),
        ("High wind", "WSPM", ("variability", "above", 90), 2, False),
        ("Rising wind", "WSPM", ("mean", "above", 90), 4, False),
        ("Rising wind", "WSPM", ("change", "above", 50), -0.1, False),
        ("Low wind change", "WSPM", ("change", "below", 10), -1, False),
        ("<b>Calm</b>", "WSPM", ("mean", "below", 10), 0.5, False),
        ("", "WSPM", ("mean", "below", 10), 0.5, False),
    ],
)
def test_a_name_is_checked_against_its_rule(name, channel, rule, threshold, expected):
    choice = RuleChoice(*rule)
    positive_rate = choice.percentile / 100 if choice.comparison == "below" else 1 - choice.percentile / 100
    assert is_name_consistent(name, channel, choice, threshold, positive_rate, DESCRIPTIONS) == expected
