"""Fits are isolated from each other, and from the caller's random state and thread settings."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import conceptscale as cs
from conceptscale.data.simulated import simulate_air
from conceptscale.threads import limit_blas_threads
from conceptscale.training import TrainingConfig, limit_spin_waiting, seed_global_rng, train_network, use_private_rng

AIR = simulate_air(400)
OPTIONS = {
    "ConceptForecaster": {"steps": 10},
    "SaliencyForecaster": {"steps": 10},
    "ConceptTS": {"steps": 3, "sizes": {"features": 4, "encoder_blocks": 1, "width": 8, "decoder_hidden": 8}},
    "CrossScaleNet": {"epochs": 1, "steps_per_epoch": 5},
}


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def count_idle_teams():
    return sum(thread.name == "idle-openmp-team" for thread in threading.enumerate())


@pytest.mark.parametrize("name", OPTIONS)
def test_seeded_fits_in_threads_equal_serial_fits(name):
    def fit_and_predict(seed):
        model = getattr(cs, name)("pm25", lookback=24, horizon=6, seed=seed, device="cpu", **OPTIONS[name])
        return model.fit(AIR).predict(AIR[:200])

    initial_state = torch.get_rng_state()
    expected = [fit_and_predict(seed) for seed in (0, 1)]
    assert torch.equal(torch.get_rng_state(), initial_state)
    assert expected[0].equals(expected[1]) == (name == "ConceptForecaster")  # which has no decoder on this table
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(fit_and_predict, seed) for seed in (0, 1)]
        while not all(future.done() for future in futures):
            torch.rand(1)  # advances the global generator during the fits
            threading.Event().wait(0.001)
    for future, forecast in zip(futures, expected, strict=True):
        pd.testing.assert_frame_equal(future.result(), forecast, check_exact=True)


def test_private_stream_equals_the_global_stream_before_and_after_training():
    def sample_weights():
        network = nn.ModuleList([nn.Linear(2, 2), nn.Conv1d(2, 2, 3), nn.GRU(2, 2), nn.Embedding(2, 2)])
        config = TrainingConfig(steps=1, batch_size=1, learning_rate=0.1)
        train_network(network, lambda _: network[0].weight.sum(), 1, None, config, seed=0)
        return network.state_dict(), torch.randn(3)

    with seed_global_rng(5):
        expected = sample_weights()
    with use_private_rng(5):
        torch.testing.assert_close(sample_weights(), expected, rtol=0, atol=0)


def test_default_dtype_is_restored_only_after_the_last_overlapping_block(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    first_block = use_private_rng(0)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(first_block.__enter__).result()
        with use_private_rng(1):
            executor.submit(first_block.__exit__, None, None, None).result()
            assert torch.get_default_dtype() == torch.float32
    assert torch.get_default_dtype() == torch.float64


def test_fit_limits_spin_waiting_and_restores_the_thread_settings(request, monkeypatch):
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(2)
    observed = []

    def record_settings(*arguments, **options):
        observed.append((torch.get_num_threads(), get_blas_thread_counts(), count_idle_teams()))
        return train_network(*arguments, **options)

    monkeypatch.setattr("conceptscale.training.train_network", record_settings)
    model = cs.SaliencyForecaster("pm25", lookback=24, horizon=6, steps=2)
    with threadpool_limits(2, user_api="blas"):
        model.fit(AIR)
        assert observed[0] == (2, {1}, 2)
        assert get_blas_thread_counts() == {2}
    assert torch.get_num_threads() == 2
    assert count_idle_teams() == 0


def test_thread_settings_are_restored_after_an_exception():
    with threadpool_limits(2, user_api="blas"):
        with pytest.raises(ZeroDivisionError), limit_spin_waiting():
            raise ZeroDivisionError
        assert get_blas_thread_counts() == {2}
    assert count_idle_teams() == 0


def test_blas_limit_is_restored_by_another_thread_than_the_one_that_set_it():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        with threadpool_limits(2, user_api="blas"):
            first.submit(limit_blas_threads().__enter__).result()
            assert get_blas_thread_counts() == {1}
            second.submit(limit_blas_threads().__exit__).result()
            assert get_blas_thread_counts() == {2}
        with threadpool_limits(3, user_api="blas"):  # has no effect while a live thread keeps control of OpenBLAS
            assert get_blas_thread_counts() == {3}
