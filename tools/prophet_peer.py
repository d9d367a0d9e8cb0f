"""Forecast a monthly CSV file of `ds` and `y` with Prophet's defaults. `benchmarks.speed` times this whole script."""

import sys

import pandas as pd
from prophet import Prophet  # type: ignore[import-not-found]

if __name__ == "__main__":
    model = Prophet().fit(pd.read_csv(sys.argv[1], parse_dates=["ds"]))
    model.predict(model.make_future_dataframe(int(sys.argv[2]), "MS", include_history=False))
