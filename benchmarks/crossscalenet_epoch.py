"""Seconds for a training epoch of the fused and the reference CrossScaleNet: ETTh1, horizon 96, batches of 32.

python -m benchmarks.crossscalenet_epoch --fresh
"""

import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import RESULTS_DIRECTORY
from conceptscale.data.batches import Batches
from conceptscale.data.schema import Schema
from conceptscale.data.windows import make_training_windows
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.crossscalenet import BATCH_SIZE, LEARNING_RATE
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.experiments.runner import job_function
from conceptscale.models.crossscalenet.network import CrossScaleNetwork, ReferenceCrossScaleNetwork
from conceptscale.training import TrainingConfig, compute_masked_mean, train_network

ROUND_COUNT = 3
GRID = [{"dataset": "ETTh1", "horizon": 96}]


def train_reference_epoch(network: ReferenceCrossScaleNetwork, batches: Batches) -> None:
    "Run a textbook training loop. It shares our data path, so the ratio measures only the network and the optimizer."
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    for indices in torch.randperm(len(batches)).split(BATCH_SIZE):
        batch = batches[indices]
        optimizer.zero_grad()
        nn.functional.mse_loss(network(batch), batch.target).backward()
        optimizer.step()


def train_fused_epoch(network: CrossScaleNetwork, batches: Batches) -> None:
    "Run one epoch of the package's training loop."

    def compute_loss(indices: Tensor) -> Tensor:
        batch = batches[indices]
        return compute_masked_mean((network(batch) - batch.target.nan_to_num()).square(), batch.target)

    config = TrainingConfig(
        steps=math.ceil(len(batches) / BATCH_SIZE), batch_size=BATCH_SIZE, learning_rate=LEARNING_RATE
    )
    train_network(network, compute_loss, len(batches), None, config, seed=0)


def time_epoch(
    train_epoch: Callable[[Any, Batches], None], network: nn.Module, batches: Batches
) -> tuple[float, float]:
    "Return the wall time and the CPU time of one epoch."
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    train_epoch(network, batches)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


@job_function("crossscalenet_epoch", version=1)
def run_job(dataset: str, horizon: int) -> dict[str, float]:
    "Return the median times of `ROUND_COUNT` alternating epochs of each network, on the CPU."
    benchmark = load_public_dataset(dataset)
    schema = Schema.fit(benchmark.train, benchmark.target)
    batches = Batches(make_training_windows(benchmark.train, None, schema, benchmark.lookback, horizon)[0])
    reference = ReferenceCrossScaleNetwork(benchmark.lookback, horizon, len(schema.channels), len(schema.targets))
    fused = CrossScaleNetwork(reference)
    rounds = [
        (*time_epoch(train_reference_epoch, reference, batches), *time_epoch(train_fused_epoch, fused, batches))
        for _ in range(ROUND_COUNT)
    ]
    reference_wall, reference_cpu, fused_wall, fused_cpu = map(median, zip(*rounds, strict=True))
    return {
        "plain_seconds": reference_wall,
        "seconds": fused_wall,
        "ratio": fused_wall / reference_wall,
        "cpu_time_ratio": fused_cpu / reference_cpu,
    }


if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
