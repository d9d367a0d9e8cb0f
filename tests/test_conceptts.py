import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

import conceptscale as cs
from conceptscale.concepts.rules import Calendar, Stat
from conceptscale.data.schema import Schema
from conceptscale.data.simulated import TARGET, simulate_air
from conceptscale.data.windows import make_training_windows
from conceptscale.forecasters.case_studies import case_study, sweep
from conceptscale.forecasters.conceptts import RESIDUAL_LABEL, group_label_windows, make_training_config
from conceptscale.forecasters.diagnostics import block_out, concept_auroc, concept_only, interventions

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")

AIR = simulate_air(900)[[TARGET, "wind", "rain", "factory"]]
TRAIN = AIR[:700]
HISTORY = AIR[:800]
FUTURE = AIR[800:]
START = AIR.index[800]
TINY_SIZES = {"features": 4, "encoder_blocks": 1, "width": 16, "decoder_hidden": 16, "gru": 4, "summary": 4}
CONCEPTS = [
    cs.Concept("calm", Stat("wind") < 1.5),
    cs.Concept("not windy", Stat("wind") < 3),
    cs.Concept("dirty", Stat(TARGET) > 50, "lookback"),
    cs.Concept("dirty hours", Stat(TARGET) > 50, "lookback_sub_window"),
    cs.Concept("busy", Stat("factory") > 0.5, "forecast_global"),
]


def make_estimator(**overrides):
    window = {"known": ["wind", "factory"], "lookback": 26, "horizon": 10}
    training = {"sizes": TINY_SIZES, "steps": 4, "learning_rate": 1e-2, "device": "cpu"}
    return cs.ConceptTS(TARGET, **window | training | {"concepts": CONCEPTS} | overrides)


@pytest.fixture(scope="module")
def model():
    return make_estimator(steps=80).fit(TRAIN)


@pytest.fixture(scope="module", params=["ConceptTS", "ConceptForecaster"])
def concept_model(request, model):
    if request.param == "ConceptTS":
        return model
    return cs.ConceptForecaster(TARGET, ["wind", "factory"], lookback=26, horizon=10, concepts=CONCEPTS).fit(TRAIN)


def test_defaults_are_the_papers():
    defaults = cs.ConceptTS(TARGET).get_params()
    paper = {"epochs": 60, "batch_size": 16, "learning_rate": 3e-4, "weight_decay": 1e-4, "patience": 5}
    assert defaults | paper | {"residual": 4, "residual_weight": 0.01, "schedule": "constant"} == defaults
    assert make_training_config(cs.ConceptTS(TARGET), window_count=33).steps == 60 * 3


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"residual": 0},
        {"known": None},
        {"concepts": None},
        {"concepts": None, "known": None},
        {"concepts": CONCEPTS[2:3]},
        {"concepts": CONCEPTS[3:4], "known": None, "residual": 0},
        {"horizon": 1, "lookback": 3},
        {"horizon": 30, "lookback": 7, "sub_window": 9},
        {"batch_size": 5000},
    ],
    ids=str,
)
def test_every_layout_explains_saves_and_backtests_its_forecast(overrides, tmp_path):
    fitted = make_estimator(**overrides).fit(TRAIN)
    future = FUTURE[: fitted.horizon_] if fitted.schema_.known else None
    forecast = fitted.predict(HISTORY, future)[TARGET]
    explanation = fitted.explain(HISTORY, future)
    np.testing.assert_allclose(explanation.base + explanation.contributions.sum(axis=1), forecast, rtol=1e-5, atol=1e-4)
    assert (RESIDUAL_LABEL in explanation.contributions) == bool(fitted.residual) and RESIDUAL_LABEL not in set(
        fitted.concepts_.name
    )
    np.testing.assert_allclose(fitted.backtest(AIR, START).forecast[: fitted.horizon_], forecast, rtol=1e-5, atol=1e-4)
    fitted.save(tmp_path / "model")
    pd.testing.assert_series_equal(cs.load(tmp_path / "model").predict(HISTORY, future)[TARGET], forecast)


def test_each_setting_keeps_its_own_sub_windows(model):
    assert model.dropped_.name.tolist() == ["dirty hours"] and not model.network_.layout.bridge
    lookback_only = make_estimator(known=None).fit(TRAIN)
    assert (
        lookback_only.concepts_.name.tolist() == ["dirty", "dirty hours"] and not lookback_only.network_.layout.bridge
    )


@pytest.mark.parametrize("known", [None, ["wind"]])
def test_a_concept_on_yesterday_is_learned_through_the_bridge(known):
    concepts = [cs.Concept("dirty yesterday", Stat(TARGET, lag=24) > 50), cs.Concept("night", Calendar("hour") < 6)]
    fitted = make_estimator(known=known, concepts=concepts, lookback=24, horizon=8, steps=80).fit(TRAIN)
    assert concept_auroc(fitted, AIR, AIR.index[700]).table.auroc["dirty yesterday"] > 0.9


def test_fits_repeat_and_preserve_the_random_state():
    before = torch.get_rng_state()
    first = make_estimator().fit(TRAIN)
    explanations = [fitted.explain(HISTORY, FUTURE[:10]).contributions for fitted in (first, clone(first).fit(TRAIN))]
    pd.testing.assert_frame_equal(*explanations, check_exact=True)
    assert torch.equal(before, torch.get_rng_state())


def test_only_known_columns_are_read_after_the_origin(model):
    changed = AIR.copy()
    changed.loc[START:, [TARGET, "rain"]] = 999.0
    first = [model.backtest(data, START).forecast[:10] for data in (AIR, changed)]
    pd.testing.assert_series_equal(*first, check_exact=True)


def test_base_and_concepts_are_the_concept_only_forecast(model):
    explanation = model.explain(HISTORY, FUTURE[:10])
    concepts_only = explanation.base + explanation.terms[[*model.concepts_.name, "trend"]].sum(axis=1)
    np.testing.assert_allclose(
        concepts_only.clip(0), case_study(model, AIR, START).lines["concepts only"].dropna(), atol=1e-3
    )


def test_refit_keeps_the_concepts(model):
    refitted = make_estimator().fit(TRAIN).refit(AIR)
    assert refitted.concepts_.equals(model.concepts_) and np.isfinite(refitted.backtest(AIR, START).forecast).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sizes": {"widht": 3}}, "width"),
        ({"sizes": {"kernel": 4}}, "odd"),
        ({"sizes": {"gru": 0}}, "gru"),
        ({"sizes": 3}, "dictionary"),
        ({"residual": -1}, "residual"),
        ({"residual_weight": float("nan")}, "residual_weight"),
        ({"learning_rate": 0}, "learning_rate"),
        ({"steps": 1.5}, "steps"),
        ({"schedule": "cosine"}, "schedule"),
    ],
)
def test_invalid_parameters_are_named(overrides, message):
    with pytest.raises(cs.InputError, match=message):
        make_estimator(**overrides).fit(TRAIN)


def test_diagnostics_start_from_the_backtests_errors(concept_model):
    with_missing = AIR.copy()
    with_missing.iloc[820:830, 0] = np.nan
    error = concept_model.backtest(with_missing, START, stride=3).eval("actual - forecast")
    for diagnostic in (interventions, block_out, concept_only):
        result = diagnostic(concept_model, with_missing, START, stride=3)
        np.testing.assert_allclose(result.table.iloc[0], [error.abs().mean(), error.pow(2).mean() ** 0.5, 0], rtol=1e-5)
        assert [bar.get_width() for bar in result.plot().axes[0].patches] == result.table.mae.tolist()


def test_flipping_raises_the_error_and_only_the_random_variant_depends_on_the_seed(concept_model):
    first, second = (interventions(concept_model, AIR, AIR.index[700], seed=seed).table.mae for seed in (0, 1))
    assert first["flip"] > first["oracle"]
    assert (first != second).tolist() == [False, False, False, True]


def test_blocking_a_single_windows_own_mean_changes_nothing(concept_model):
    table = block_out(concept_model, AIR[:810], START).table
    assert table.change["without lookback"] == table.change["without forecast_global"] == 0


def test_auroc_is_scikit_learns_averaged_over_sub_windows(concept_model):
    windows = concept_model.make_backtest_windows(AIR, AIR.index[700])
    with torch.no_grad():
        activations = concept_model.compute_activations(windows)["forecast"][..., 0]
    labels = concept_model.concept_set_.compute_labels(windows, concept_model.sub_window_)["forecast"][..., 0]
    result = concept_auroc(concept_model, AIR, AIR.index[700])
    assert result.table.auroc["calm"] == pytest.approx(roc_auc_score(labels, activations, average="macro"), abs=1e-4)
    assert len(result.plot().axes[0].patches) == result.table.auroc.count()


def test_auroc_is_undefined_without_both_labels(model):
    result = concept_auroc(model, AIR[:810], START)
    assert result.table.auroc.isna().all() and not result.plot().axes[0].patches


def test_a_sweep_moves_one_concept_or_its_siblings_too(concept_model):
    isolated, together = (
        sweep(concept_model, "not windy", AIR, START, values=[0], together=flag) for flag in (False, True)
    )
    intervened = concept_model.predict(HISTORY, FUTURE[:10], set_concepts={"not windy": 0})[TARGET]
    np.testing.assert_allclose(together.forecasts[0], intervened, rtol=1e-5)
    assert np.allclose(isolated.forecasts[0], intervened) == concept_model.edits_inputs
    assert len(isolated.plot().axes[0].lines) == 2


def test_a_case_study_shows_one_sub_window_and_hides_the_unknown_future(concept_model):
    case = case_study(concept_model, AIR, START, top=1, step=6)
    assert case.active.scope.is_unique
    segment = case.active.set_index("scope").loc["forecast"]
    assert segment.start <= AIR.index[805] <= segment.end
    assert case.inputs.rain[START:].isna().all() and case.inputs.wind[START:].notna().all()
    assert len(case.plot("wind").axes) == 2 + len(case.active)


def test_case_studies_find_the_named_series():
    panel = pd.concat([AIR.assign(site="a"), (AIR * 2).assign(site="b")])
    fitted = make_estimator(series="site").fit(panel[panel.index < START])
    case = case_study(fitted, panel, START, series="b")
    np.testing.assert_allclose(case.lines.actual[START:], 2 * FUTURE[TARGET][:10])
    with pytest.raises(cs.InputError, match="no series"):
        sweep(fitted, "calm", panel, START, series="c")


def test_diagnostics_name_the_invalid_argument(model):
    with pytest.raises(cs.InputError, match="calm"):
        sweep(model, "clam", AIR, START)
    with pytest.raises(cs.InputError, match="cannot be set"):
        sweep(model, "calm", AIR, START, values=[2])
    with pytest.raises(cs.InputError, match="step"):
        case_study(model, AIR, START, step=11)
    with pytest.raises(cs.InputError, match="no concepts"):
        interventions(cs.CrossScaleNet(TARGET), AIR)


class RecordingProposer:
    def propose(self, task):
        self.task = task
        return cs.ConceptSet(CONCEPTS)


def test_make_task_returns_the_task_of_fit_and_leaves_the_estimator_unfitted(concept_model):
    proposer = RecordingProposer()
    estimator = clone(concept_model).set_params(concepts=proposer, steps=2)
    attribute_names = set(vars(estimator))
    task = estimator.make_task(TRAIN)
    assert set(vars(estimator)) == attribute_names
    estimator.fit(TRAIN)
    np.testing.assert_array_equal(task.windows.origins, proposer.task.windows.origins)
    assert (task.sub_window, task.normalization) == (proposer.task.sub_window, proposer.task.normalization)


@pytest.mark.parametrize("estimator_class", [cs.ConceptTS, cs.ConceptForecaster])
def test_nested_parameters_reach_the_default_proposer(estimator_class):
    estimator = estimator_class(TARGET).set_params(concepts__max_concepts=5)
    assert clone(estimator).get_params()["concepts__max_concepts"] == 5
    assert estimator.set_params(concepts=None).concepts is None


def test_labels_are_shared_only_within_one_series_and_one_block():
    times = pd.date_range("2024-01-01", periods=61, freq="h")
    rng = np.random.default_rng(0)
    table = pd.concat(pd.DataFrame({"shop": name, "y": rng.normal(size=61)}, times) for name in "ab")
    windows = make_training_windows(table, None, Schema.fit(table, "y", series="shop"), 8, 4)[0]
    first_indices, block_indices = group_label_windows(windows, label_stride=6)
    sources = first_indices[block_indices]
    assert np.array_equal(windows.series[sources], windows.series) and set(windows.series) == {0, 1}
    assert set(windows.origins - windows.origins[sources]) == set(range(6))


@pytest.mark.parametrize("parameters", [{"embedding_scale": -1}, {"residual_reduction": "max"}, {"label_stride": 0}])
def test_an_invalid_ablation_parameter_is_named(parameters):
    with pytest.raises(cs.InputError, match=next(iter(parameters))):
        cs.ConceptTS("y", **parameters).check_parameters()
