"""The boosters' child process, which macOS needs, on any platform."""

import gc
import sys
from functools import partial

import numpy as np
import psutil
import pytest

from conceptscale.baselines import boosters

FEATURES = np.random.default_rng(0).normal(size=(300, 3))
EXAMPLES = boosters.Examples(FEATURES, np.abs(FEATURES[:, 0]))
SETTINGS = {"loss": "mae", "max_rounds": 10, "seed": 0}


@pytest.mark.parametrize("train", [boosters.train_lightgbm, boosters.train_xgboost])
def test_a_child_process_without_torch_trains_the_same_model_and_ends_with_it(train, monkeypatch):
    expected = boosters.run_training(train, EXAMPLES, EXAMPLES, **SETTINGS)
    monkeypatch.setattr(boosters, "NEEDS_OWN_PROCESS", True)
    earlier_children = set(psutil.Process().children())
    ensemble = boosters.run_training(train, EXAMPLES, EXAMPLES, **SETTINGS)
    (child,) = set(psutil.Process().children()) - earlier_children
    assert ensemble[1:] == expected[1:]
    with pytest.raises((RuntimeError, ValueError), match="eature"):
        ensemble.predict(FEATURES[:, :2])
    np.testing.assert_array_equal(ensemble.predict(FEATURES), expected.predict(FEATURES))
    if sys.platform == "linux":
        assert not [mapping.path for mapping in child.memory_maps() if "libtorch" in mapping.path]
    del ensemble
    gc.collect()
    assert not child.is_running()


def test_a_child_that_exits_raises_an_error():
    with pytest.raises(RuntimeError, match="process ended"):
        boosters.BoosterProcess().send_request(partial(sys.exit, 3))
