"""ConceptTS's training speed on the CPU. Its accuracy is measured by `conceptscale reproduce conceptts`.

python -m benchmarks.conceptts [--only experiment=throughput] [--report]

The experiments are `two_cores` (one fit under the `quick` profile) and `throughput`. Run them on an idle machine.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import RESULTS_DIRECTORY
from conceptscale.concepts.recorded import beijing_concepts
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.conceptts import FUTURE_AWARE_COUNTS, LOOKBACK_ONLY_COUNTS, get_concept_parameters
from conceptscale.experiments.jobs import fit_estimator
from conceptscale.experiments.profiles import read_profile
from conceptscale.experiments.protocols import BenchmarkDataset, load_public_dataset, score_estimator
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.concept_model import ConceptModel
from conceptscale.models.conceptts.loss import compute_conceptts_loss
from conceptscale.models.conceptts.network import ConceptTSNetwork, NetworkLayout, Sizes, build_reference_network
from conceptscale.training import TrainingConfig, seed_global_rng, train_network

FUTURE_AWARE = "future-aware"
LOOKBACK_ONLY = "look-back only"
CONCEPT_COUNTS = {FUTURE_AWARE: FUTURE_AWARE_COUNTS, LOOKBACK_ONLY: LOOKBACK_ONLY_COUNTS}
WARMUP_STEPS = 2


def fit_with_recorded_concepts(
    model: str, dataset: BenchmarkDataset, setting: str, **parameters: Any
) -> tuple[ConceptModel, dict[str, Any]]:
    "Return the fitted estimator and its training statistics."
    concepts = beijing_concepts(CONCEPT_COUNTS[setting])
    fitted, statistics = fit_estimator(
        dataset, model, future_aware=setting == FUTURE_AWARE, concepts=concepts, **parameters
    )
    del statistics["budget"]  # a row already has the job's settings
    return fitted, statistics | {"concepts": len(fitted.concept_set_)}


def measure_fit(station: str, setting: str, model: str, stride: int, **parameters: Any) -> dict[str, Any]:
    "Return the training statistics and the test errors of one fit."
    dataset = load_public_dataset(f"beijing/{station}")
    fitted, statistics = fit_with_recorded_concepts(model, dataset, setting, **parameters)
    return score_estimator(fitted, dataset, stride) | statistics


def measure_throughput(batch_size: int, rounds: int = 5, steps: int = 6) -> dict[str, Any]:
    "Time a CPU training step of the fused and the reference network, with the same loop, loss and optimizer."
    with seed_global_rng(0):
        fused = ConceptTSNetwork(NetworkLayout(11, 10, 96, 96, 4, FUTURE_AWARE_COUNTS), Sizes())
        past, future, target = torch.randn(batch_size, 96, 22).split([11, 10, 1], dim=2)
        labels = {
            scope: torch.rand_like(logits).round()
            for scope, logits in fused.predict_concepts(past, future).logits.items()
        }

    def compute_loss(network: ConceptTSNetwork) -> torch.Tensor:
        forecast, encoding = network(past, future)
        return compute_conceptts_loss(forecast, encoding, target[..., 0], labels, 4, 0.01)

    def compute_gradient(network: ConceptTSNetwork) -> torch.Tensor:
        gradients = torch.autograd.grad(compute_loss(network), [*fused.parameters()])
        return torch.cat([gradient.flatten() for gradient in gradients])

    def time_steps(network: ConceptTSNetwork) -> np.ndarray:
        timestamps: list[tuple[float, float]] = []
        config = TrainingConfig(
            steps=steps + WARMUP_STEPS,
            batch_size=batch_size,
            learning_rate=3e-4,
            weight_decay=1e-4,
            decoupled_weight_decay=False,
            check_every=steps + WARMUP_STEPS,
        )

        def record_time(_: float) -> None:
            timestamps.append((time.perf_counter(), time.process_time()))

        train_network(
            network, lambda _: compute_loss(network), batch_size, None, config, seed=0, after_step=record_time
        )
        return np.diff(timestamps, axis=0)[-steps:]

    networks = (fused, build_reference_network(fused))
    fused_gradient, reference_gradient = map(compute_gradient, networks)
    timings = np.array([[time_steps(network) for network in networks] for _ in range(rounds)])
    (fused_wall, fused_cpu), (reference_wall, reference_cpu) = np.median(timings, axis=(0, 2))
    return {
        "fast_ms": 1e3 * fused_wall,
        "plain_ms": 1e3 * reference_wall,
        "speedup": reference_wall / fused_wall,
        "speedup_in_cpu_time": reference_cpu / fused_cpu,
        "gradient_gap": float((fused_gradient - reference_gradient).norm() / reference_gradient.norm()),
    }


EXPERIMENTS: dict[str, Callable[..., dict[str, Any]]] = {"two_cores": measure_fit, "throughput": measure_throughput}


@job_function("conceptts", version=1)
def run_job(experiment: str, profile: str, precision: str, **settings: Any) -> dict[str, Any]:
    "Run one of `EXPERIMENTS`."
    if precision != "float32":
        raise ValueError(f"The {profile} profile has precision={precision}, but ConceptTS trains in float32.")
    return EXPERIMENTS[experiment](**settings)


def build_grid(profile_name: str) -> list[dict[str, Any]]:
    "Return the profile's jobs. The settings include the budget, so a changed profile has new keys."
    profile = read_profile(profile_name)
    fit = {"experiment": "two_cores", "model": "ConceptTS", "setting": FUTURE_AWARE, "device": "cpu"}
    fit |= {"station": profile["stations"][0], "seed": profile["seeds"][0], "stride": profile["test_stride"]}
    fit |= get_concept_parameters(profile, "ConceptTS", future_aware=True)
    grid = [fit, {"experiment": "throughput", "batch_size": profile["conceptts.batch_size"]}]
    return [{"profile": profile_name, "precision": profile["precision"], **settings} for settings in grid]


GRID = build_grid("quick")

if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
