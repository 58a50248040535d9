import pytest

from ddpfix.simulator import why_unavailable


@pytest.fixture(autouse=True, scope="package")
def _needs_the_simulator():
    if reason := why_unavailable():
        pytest.skip(reason)
