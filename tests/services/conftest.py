import pytest

from retrace_services.stack.control import scratch_stack


@pytest.fixture(scope="module")
def stack_values():
    return {}


@pytest.fixture(scope="module")
def stack(stack_values):
    """The real services, Redis and Prometheus on loopback. Commands find them by RETRACE_HOME."""
    with (
        scratch_stack(**{"workers": 2} | stack_values) as settings,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RETRACE_HOME", str(settings.home))
        yield settings
