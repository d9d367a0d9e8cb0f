"""`Estimator` behaves as scikit-learn's base class does."""

import pytest
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.utils.validation import check_is_fitted

import conceptscale as cs
from conceptscale.data.simulated import simulate_air


class ReferenceForecaster(BaseEstimator):
    __init__ = cs.ConceptForecaster.__init__


def test_the_parameters_are_those_that_scikit_learn_finds():
    model = cs.ConceptForecaster("y", ["x"], concepts=cs.OfflineProposer(max_concepts=3))
    reference = ReferenceForecaster.__new__(ReferenceForecaster)
    vars(reference).update(vars(model))
    assert list(model.get_params().items()) == list(reference.get_params().items())
    assert repr(model) == "ConceptForecaster(concepts=OfflineProposer(max_concepts=3), known=['x'], target='y')"


def test_an_invalid_parameter_is_rejected():
    with pytest.raises(cs.InputError, match="Did you mean 'horizon'"):
        cs.ConceptForecaster("y").set_params(horizn=3)
    with pytest.raises(cs.InputError, match="seed is of type int, which has no parameters"):
        cs.ConceptForecaster("y").set_params(seed__value=3)


def test_a_grid_search_fits_a_forecaster():
    model = cs.ConceptForecaster("pm25", past=[], horizon=4)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)
    search = GridSearchCV(
        model, {"lookback": [8, 12]}, scoring=lambda fitted, rows: fitted.lookback_, cv=TimeSeriesSplit(2)
    )
    best = search.fit(simulate_air(150)).best_estimator_
    check_is_fitted(best)
    assert best.lookback_ == 12
