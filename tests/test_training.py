import subprocess
import sys
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from conceptscale.errors import InputError
from conceptscale.training import TrainingConfig, choose_device, compute_masked_mean, seed_global_rng, train_network

with seed_global_rng(0):
    INPUTS = torch.randn(50, 3)
    TARGETS = torch.randn(50, 1)
    UNTRAINED = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

make_config = partial(TrainingConfig, batch_size=16, learning_rate=0.05)


def compute_mse(network, indices=slice(None)):
    return (network(INPUTS[indices]) - TARGETS[indices]).square().mean()


def train_copy(config, validate=None, **options):
    network = deepcopy(UNTRAINED)
    history = train_network(network, partial(compute_mse, network), 50, validate, config, seed=0, **options)
    return network, history


def test_l2_penalty_clipping_and_halving_match_torch():
    config = make_config(
        steps=12,
        batch_size=50,
        weight_decay=0.1,
        decoupled_weight_decay=False,
        check_every=4,
        schedule="halving",
        max_gradient_norm=0.1,
    )
    network, _ = train_copy(config)
    reference = deepcopy(UNTRAINED)
    optimizer = torch.optim.Adam(reference.parameters(), 0.05, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    for _ in range(12):
        optimizer.zero_grad()
        compute_mse(reference).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_halving_delay_postpones_the_first_halving():
    rates = []
    train_copy(make_config(steps=4, check_every=1, schedule="halving", halving_delay=1), after_step=rates.append)
    assert rates == [0.05, 0.05, 0.025, 0.0125]


def test_averaged_weights_are_kept_and_do_not_affect_the_updates():
    network = deepcopy(UNTRAINED)
    biases = []
    config = make_config(steps=30, ema_decay=0.5, check_every=7)
    loss = partial(compute_mse, network)
    history = train_network(network, loss, 50, None, config, 0, after_step=lambda _: biases.append(network[0].bias + 0))
    unaveraged, unaveraged_history = train_copy(make_config(steps=30, check_every=7))
    assert torch.equal(biases[-1], unaveraged[0].bias)
    assert history.equals(unaveraged_history)
    expected = UNTRAINED[0].bias
    for step, bias in enumerate(biases, 1):
        expected = expected.lerp(bias, 1 - min(0.5, step / (step + 9)))
    torch.testing.assert_close(network[0].bias, expected)


def test_patience_counts_validations_and_stop_at_reproduces_the_best_weights():
    errors = iter([3, 1, 2, 1, 5, 0])
    config = make_config(steps=100, check_every=5, patience=3, schedule="one_cycle")
    stopped, history = train_copy(config, lambda: next(errors))
    assert list(history.step) == [5, 10, 15, 20, 25]
    assert not stopped.training
    refitted, _ = train_copy(make_config(steps=100, check_every=5, schedule="one_cycle", stop_at=10))
    assert torch.equal(stopped[0].weight, refitted[0].weight)


def test_each_epoch_covers_every_sample_in_a_seeded_order():
    def record_batches(seed):
        network = deepcopy(UNTRAINED)
        batches = []

        def compute_loss(indices):
            batches.append(indices)
            return compute_mse(network, indices)

        train_network(network, compute_loss, 50, None, make_config(steps=8), seed)
        return torch.stack(batches)

    assert all(len(epoch.unique()) == 50 for epoch in record_batches(0).split(4))
    assert torch.equal(record_batches(0), record_batches(0))
    assert not torch.equal(record_batches(0), record_batches(1))


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 10])
def test_short_cycle_does_not_exceed_the_learning_rate(steps):
    config = make_config(steps=steps, learning_rate=0.1, schedule="one_cycle")
    assert all(0 < config.compute_schedule(step)[0] <= 0.1 for step in range(1, steps + 1))


def test_unused_and_frozen_parameters_are_unchanged_even_under_no_grad():
    network = nn.ModuleList([deepcopy(UNTRAINED), deepcopy(UNTRAINED)])
    network[0][0].requires_grad_(False)
    with torch.no_grad():
        train_network(network, partial(compute_mse, network[0]), 50, None, make_config(steps=5, weight_decay=1), 0)
    assert torch.equal(network[1][2].weight, UNTRAINED[2].weight)
    assert torch.equal(network[0][0].weight, UNTRAINED[0].weight)
    assert not torch.equal(network[0][2].weight, UNTRAINED[2].weight)


def test_non_finite_loss_raises():
    with pytest.raises(InputError, match=r"training loss was .* Lower the learning rate"):
        train_copy(make_config(steps=20, learning_rate=1e30))
    with pytest.raises(InputError, match="validation error was nan by step 4"):
        train_copy(make_config(steps=20), lambda: float("nan"))


def test_batch_without_targets_has_zero_loss_and_gradient():
    forecast = torch.ones(3, requires_grad=True)
    target = torch.full((3,), torch.nan)
    loss = compute_masked_mean((forecast - target.nan_to_num()).square(), target)
    loss.backward()
    assert loss == 0
    assert not forecast.grad.any()


def test_progress_bar_is_shown_if_requested_or_interactive(capsys, monkeypatch):
    def is_shown(progress):
        train_copy(make_config(steps=2), progress=progress)
        return "Training" in capsys.readouterr().err

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.delenv("IN_TEST", raising=False)
    assert is_shown(True)
    assert not is_shown("auto")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert is_shown("auto")
    assert not is_shown(False)
    monkeypatch.setenv("IN_TEST", "1")
    assert not is_shown("auto")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x", None, 0])
def test_unknown_device_is_rejected(name):
    with pytest.raises(InputError, match="device"):
        choose_device(name)


def test_auto_selects_a_gpu_only_for_a_network_that_prefers_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device("auto", prefers_gpu=True).type == choose_device("cuda", prefers_gpu=False).type == "cuda"
    assert choose_device("auto", prefers_gpu=False).type == "cpu"


def test_training_does_not_import_the_torch_compiler():
    code = """
import sys, torch
from conceptscale.training import TrainingConfig, train_network
network = torch.nn.Linear(1, 1)
config = TrainingConfig(steps=2, batch_size=1, learning_rate=0.1, ema_decay=0.9, max_gradient_norm=1)
train_network(network, lambda indices: network(indices[:, None].float()).sum(), 2, None, config, 0)
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "False"


@pytest.mark.parametrize(
    ("second_errors", "expected_kept"), [([1.9, 1.4, 3.0], [False, True]), ([1.1, 2.1, 3.1], [True, False])]
)
def test_earlier_weights_are_kept_only_if_significantly_better(second_errors, expected_kept):
    errors = iter(torch.tensor([[1.0, 2.0, 3.0], second_errors]))
    _, history = train_copy(make_config(steps=2, check_every=1), lambda: next(errors))
    assert history.validation_error.tolist() == pytest.approx([2.0, 2.1])
    assert history.kept.tolist() == expected_kept
