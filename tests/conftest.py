import os

import pytest
from hypothesis import HealthCheck, settings

# One thread a process, here and in every rank and worker that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# torch looks up a name for each connection to its store. Wait 1 s for a lost answer, not 5.
os.environ["RES_OPTIONS"] = "timeout:1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every test on several ranks is slow."""
    for item in items:
        if "ranks" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)
