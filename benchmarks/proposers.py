"""Test error of both concept estimators on Aotizhongxin, with equally many concepts from each of four sources.

python -m benchmarks.proposers [--only model=ConceptTS] [--workers N] [--report]

ConceptTS has the `quick` profile's budget, and again a reduced one (`--only steps=600`). No job calls a language model.
"""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import RESULTS_DIRECTORY, SEEDS, TEST_STRIDE
from conceptscale.concepts.recorded import beijing_concepts, load_smollm2_concepts
from conceptscale.concepts.rules import Scope
from conceptscale.concepts.sets import ConceptSet
from conceptscale.experiments.benchmarking import run_benchmark, tabulate_records
from conceptscale.experiments.comparisons import compare_errors
from conceptscale.experiments.jobs import compute_fingerprint, fit_estimator
from conceptscale.experiments.profiles import read_profile
from conceptscale.experiments.protocols import load_dataset, score_estimator
from conceptscale.experiments.runner import Job, Store, job_function
from conceptscale.experiments.tables import NOT_RUN
from conceptscale.proposers.base import ProposalTask
from conceptscale.proposers.endpoint import Reply
from conceptscale.proposers.offline import ConceptSource, OfflineProposer
from conceptscale.proposers.structured import request_structured_concepts

DATASET = "beijing/Aotizhongxin"
LANGUAGE_MODEL = "SmolLM2-1.7B"
RANDOM_RULES = "random rules"
SOURCES = (LANGUAGE_MODEL, "recorded pool", "offline proposer", RANDOM_RULES)
MODELS = ("ConceptTS", "ConceptForecaster")
REDUCED_CONCEPTTS = {  # about 30 s on one core, where the `quick` profile takes over 200 s
    "sizes": {"features": 4, "encoder_blocks": 3, "width": 32, "decoder_hidden": 32},
    "steps": 600,
    "check_every": 600,
    "label_stride": 6,  # Appendix E
}
RANDOM_REPAIRS = 10  # enough to replace every duplicate draw


@dataclass(frozen=True)
class RandomProposer:
    "Answers the structured mode's requests with uniform draws from their schemas, seeded by the task."

    counts: dict[Scope, int]

    def propose(self, task: ProposalTask) -> ConceptSet:
        "Return as many of the drawn rules in each scope as `counts` has."
        rng = np.random.default_rng(task.seed)

        def draw_reply(prompt: str, schema: dict[str, Any]) -> Reply:
            array = schema["properties"]["rules"]
            choices = {name: field["enum"] for name, field in array["items"]["properties"].items() if "enum" in field}
            rules = [
                {name: rng.choice(values).item() for name, values in choices.items()} for _ in range(array["maxItems"])
            ]
            return Reply(json.dumps({"rules": rules}), False, RANDOM_RULES, "")

        drawn = request_structured_concepts(task, draw_reply, repairs=RANDOM_REPAIRS)
        scopes = {scope: drawn.select_scope(scope) for scope in self.counts}
        return ConceptSet(
            concepts[index]
            for scope, concepts in scopes.items()
            for index in sorted(rng.permutation(len(concepts))[: self.counts[scope]])
        )


def make_concept_source(source: str, counts: dict[Scope, int]) -> ConceptSource:
    "Return the `concepts=` of one of `SOURCES`. The offline proposer gets only the total, and chooses its own scopes."
    sources: list[ConceptSource] = [
        load_smollm2_concepts(),
        beijing_concepts(counts),
        OfflineProposer(sum(counts.values())),
        RandomProposer(counts),
    ]
    return sources[SOURCES.index(source)]


def compute_rule_digest(concepts: ConceptSet) -> str:
    "Return a hash of the scopes and rules, so that another recorded run gives the jobs other keys."
    return hashlib.sha256(repr([(concept.scope, str(concept.rule)) for concept in concepts]).encode()).hexdigest()[:16]


@job_function("proposers", version=1, fingerprint=compute_fingerprint)
def run_job(
    source: str, counts: dict[Scope, int], rule_digest: str, stride: int, generated: bool, **settings: Any
) -> dict[str, Any]:
    "Return the test errors and training statistics of one fit. `rule_digest` is only part of the key."
    dataset = load_dataset(DATASET, generated)
    fitted, statistics = fit_estimator(dataset, concepts=make_concept_source(source, counts), **settings)
    return (
        score_estimator(fitted, dataset, stride, by_window=True) | statistics | {"concepts": len(fitted.concept_set_)}
    )


def build_grid(profile_name: str) -> list[dict[str, Any]]:
    "Return a job for each model, source and seed. ConceptTS has no residual channel, which would bypass the concepts."
    profile = read_profile(profile_name)
    concepts = load_smollm2_concepts()
    common = {
        "counts": dict(Counter(concept.scope for concept in concepts)),
        "rule_digest": compute_rule_digest(concepts),
        "stride": max(TEST_STRIDE, profile["test_stride"]),
        "generated": profile["generated"],
    }
    conceptts, concept_forecaster = (
        {"model": model} | profile.get_parameters(model, f"{model}.tables") for model in MODELS
    )
    conceptts["residual"] = 0
    return [
        {"source": source, "seed": seed, **common, **parameters}
        for seed in SEEDS
        for parameters in (conceptts, conceptts | REDUCED_CONCEPTTS, concept_forecaster)
        for source in SOURCES
    ]


GRID = build_grid("quick")


def summarize_results() -> pd.DataFrame:
    "Return each estimator's MAE for each source, and its ratio to the MAE with random rules, with a 90% interval."
    store = Store(RESULTS_DIRECTORY)
    records: dict[str, list[Any]] = {}
    for settings in GRID:
        estimator = settings["model"] + (", reduced" if "sizes" in settings else "")
        records.setdefault(estimator, []).append(store.load_current(Job(run_job, None, settings)))
    rows = []
    for estimator, stored in records.items():
        runs = tabulate_records(filter(None, stored)).assign(dataset=DATASET)
        if runs.empty:
            rows.append({"Estimator": estimator, "Source": "all", "MAE": NOT_RUN})
            continue
        by_source = {source: runs[runs["source"] == source] for source in SOURCES}
        for source, selected in by_source.items():
            row = {"Estimator": estimator, "Source": source, "Seeds": str(len(selected)), "MAE": NOT_RUN}
            if len(selected):
                row["Concepts"] = f"{selected['concepts'].mean():.0f}"
                row["MAE"] = f"{selected['mae'].mean():.2f} ± {selected['mae'].std():.2f}".removesuffix(" ± nan")
            if len(selected) and source != RANDOM_RULES and len(by_source[RANDOM_RULES]):
                ratio = compare_errors(source, selected, by_source[RANDOM_RULES])
                row["Over random"] = f"{ratio.estimate:.3f} ± {ratio.half_width:.3f}".removesuffix(" ± inf")
            rows.append(row)
    return pd.DataFrame(rows, columns=["Estimator", "Source", "Concepts", "Seeds", "MAE", "Over random"]).fillna("")


if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
    print(summarize_results().to_string(index=False))
