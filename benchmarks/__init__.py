"""Grids of benchmark jobs, and their targets. Run one with `python -m benchmarks.NAME`.

`conceptscale.experiments.benchmarking` describes how to add one. Job names, settings and result keys are stored in
`results/`, and must not be renamed.
"""

from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).parent / "results"
STATIONS = ("Aotizhongxin", "Dingling", "Tiantan")
SEEDS = (0, 1, 2)
TEST_STRIDE = 7  # between scored origins of ConceptForecaster, which conditions on the whole history at each
