import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def full_disk():
    "A context manager in which a write fails once a file exceeds `max_bytes`."
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit_file_size(max_bytes=100_000):
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    return limit_file_size


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CONCEPTSCALE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CONCEPTSCALE_DATA does not name a directory of the public data sets")
    return Path(directory)
