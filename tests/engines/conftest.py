"""A test that takes `me` runs on every rank of its module's `RANKS` processes, which all its tests share."""

import pytest

from support.engines.workers import Workers


@pytest.fixture(scope="module")
def workers_by_device(request):
    module = f"engines.{request.path.stem}"
    workers = {device: Workers(module, request.module.RANKS, device) for device in ("cpu", "cuda")}
    yield workers
    for each in workers.values():
        each.stop()


@pytest.fixture
def me(workers_by_device, device):
    """Stands in for the `Rank` that the test is given in each process."""
    return workers_by_device[device]


def pytest_pyfunc_call(pyfuncitem):
    if "me" not in pyfuncitem.funcargs:
        return None
    parameters = {name: value for name, value in pyfuncitem.callspec.params.items() if name != "device"}
    if failures := pyfuncitem.funcargs["me"].run(pyfuncitem.originalname, parameters):
        pytest.fail("\n".join(failures), pytrace=False)
    return True
