"""Fit Prophet to one table, and write its components. `benchmarks.components` runs this in its own environment."""

import json
import sys
from pathlib import Path

import pandas as pd
import prophet  # type: ignore[import-not-found]


def write_components(directory: Path) -> None:
    "Read table.csv and settings.json from `directory`, and write components.csv and version.txt there."
    table = pd.read_csv(directory / "table.csv", parse_dates=["ds"])
    settings = json.loads((directory / "settings.json").read_text(encoding="utf-8"))
    model = prophet.Prophet(uncertainty_samples=0)
    for column in settings["known"]:
        model.add_regressor(column)
    if settings["country"]:
        model.add_country_holidays(settings["country"])
    model.fit(table[: -settings["horizon"]])
    forecast = model.predict(table[-settings["horizon"] :].drop(columns="y"))
    names = ["trend", "holidays", *model.seasonalities, *settings["known"]]
    components = forecast.reindex(columns=names, fill_value=0.0)
    components = components.rename(columns={name: f"{name} seasonality" for name in model.seasonalities})
    components.to_csv(directory / "components.csv", index=False)
    (directory / "version.txt").write_text(prophet.__version__, encoding="utf-8")


if __name__ == "__main__":
    write_components(Path(sys.argv[1]))
