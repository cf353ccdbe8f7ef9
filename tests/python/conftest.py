import pytest

import kvferry
from driver import Driver


def pytest_collection_modifyitems(items):
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy:
        with kvferry.Context() as ctx:
            why_not = ctx.info().no_accelerator
        for item in needy if why_not else ():
            item.add_marker(pytest.mark.skip(reason=f"no GPU: {why_not}"))


@pytest.fixture
def ctx():
    """A context that leaves any GPU alone."""
    with kvferry.Context(accelerator="none") as context:
        yield context


@pytest.fixture
def gpu():
    with kvferry.Context(accelerator="cuda") as context:
        yield context


@pytest.fixture
def driver(gpu):
    with Driver() as cuda:
        yield cuda
        cuda.open_gates()
        gpu.close()
