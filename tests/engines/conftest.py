"""A test that takes `engine` runs on two processes, which its module's tests share.

In each of them, the test is given what the module's `start_engine(device)` returned.
"""

import pytest

from support.engines.workers import Workers


@pytest.fixture(scope="module")
def workers_by_device(request):
    workers = {device: Workers(f"engines.{request.path.stem}", device) for device in ("cpu", "cuda")}
    yield workers
    for each in workers.values():
        each.stop()


@pytest.fixture
def engine(workers_by_device, device):
    return workers_by_device[device]


def pytest_pyfunc_call(pyfuncitem):
    if "engine" not in pyfuncitem.funcargs:
        return None
    parameters = {name: value for name, value in pyfuncitem.callspec.params.items() if name != "device"}
    if failures := pyfuncitem.funcargs["engine"].run(pyfuncitem.originalname, parameters):
        pytest.fail("\n".join(failures), pytrace=False)
    return True
