"""Time-series forecasts that a person can read, question and steer."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `conceptscale --help` imports no torch.
_HOMES = {
    "Concept": "concepts.sets",
    "ConceptForecaster": "forecasters.concept_forecaster",
    "ConceptSet": "concepts.sets",
    "ConceptTS": "forecasters.conceptts",
    "CrossScaleNet": "forecasters.crossscalenet",
    "InputError": "errors",
    "LLMProposer": "proposers.llm",
    "OfflineProposer": "proposers.offline",
    "SaliencyForecaster": "forecasters.saliency_forecaster",
    "cross_validate": "forecasters.cross_validation",
    "load": "forecasters.serialization",
    "make_report": "report.reporting",
    "read_table": "io.reader",
}
_MODULES = {
    "case_studies": "forecasters.case_studies",
    "datasets": "data.datasets",
    "diagnostics": "forecasters.diagnostics",
}
__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
