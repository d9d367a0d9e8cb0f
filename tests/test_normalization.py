import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from conceptscale.normalization import Rescaler, compute_instance_norm, standardize


@pytest.mark.parametrize("ddof", [0, 1])
def test_standardize_matches_pandas_groupby(ddof):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((90, 3)) < 0.2, np.nan, rng.normal(5, 3, (90, 3)))
    series = np.repeat([4, 1, 7], [20, 30, 40])
    values[:20, 0] = np.nan
    grouped = pd.DataFrame(values).groupby(series)
    expected = (values - grouped.transform("mean")) / grouped.transform("std", ddof=ddof)
    np.testing.assert_allclose(standardize(values, series, ddof=ddof), expected)


def test_standardize_handles_constant_and_empty_input():
    np.testing.assert_array_equal(standardize([0.1, 0.1, 0.1, np.nan]), [0, 0, 0, np.nan])
    assert np.isnan(standardize([2.0], ddof=1, constant_value=np.nan)).all()
    assert standardize(np.empty((0, 2))).shape == (0, 2)


def test_constant_lookback_normalizes_to_zero():
    past = torch.full((1, 7, 1), 0.1, dtype=torch.float64)
    assert not compute_instance_norm(past).normalize(past + 1).any()


def test_covariates_are_rescaled_only_with_a_target():
    rescaler = Rescaler(1, ranges=torch.tensor([[-1.0, -1], [1, 1], [1, 1]]), zero=torch.tensor([-10.0, -10]))
    past = torch.tensor([[[0.0, 30]], [[30, 30]]]) + torch.tensor([[-1.0], [1]])
    transform = rescaler(past, movable=torch.tensor([True, True]))
    assert transform.center[:, 0].tolist() == [[0, 0], [30, 30]]


def test_module_does_not_import_torch():
    code = "import sys, conceptscale.normalization; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "False"
