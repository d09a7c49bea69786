import os
import shutil
import threading
import time

import pytest
from fakes import FakeNvml, build_nvml

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        # All other tests expect a CPU, also on a machine that has a GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    only = item.get_closest_marker("backend")
    if only and BACKEND not in only.args:
        pytest.skip(f"for {' and '.join(only.args)}")
    if item.get_closest_marker("gpu") and not (
        item.config.option.markexpr == "gpu" and shutil.which("nvidia-smi")
    ):
        pytest.skip("needs an NVIDIA GPU and `pytest -m gpu`")


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(nvml_library):
    with FakeNvml(nvml_library) as fake:
        yield fake


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("gpuwatch")]


@pytest.fixture(autouse=True)
def no_thread_left_behind():
    yield
    deadline = time.monotonic() + 5
    while our_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not our_threads()
