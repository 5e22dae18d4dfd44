import gc
import os
import zlib

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from support import interpreter, targets

from fused_act._recomputation import packing, scope
from fused_act.conversion.analysis import sites
from fused_act.conversion.runtime import norms

interpreter.patch_once_for_each_launch()


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        help=f"run only the case table, on these of {', '.join(targets.ALL)} (comma-separated)",
    )
    parser.addoption(
        "--exhaustive", action="store_true", help="also the slow and thinned-out cases"
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("targets")
        names = chosen.split(",") if chosen else targets.DEFAULT
        if metafunc.definition.get_closest_marker("kernels"):
            names = [name for name in names if name != "torch"]
        if only := metafunc.definition.get_closest_marker("only_on"):
            names = [name for name in names if name in only.args]
        metafunc.parametrize("target", names, indirect=True)


def is_left_to_the_sweep(item):
    if "target" in item.fixturenames and targets.is_emulated(item.callspec.params["target"]):
        if thinned := item.get_closest_marker("thinned"):
            return zlib.crc32(item.name.encode()) % thinned.args[0] != 0
        if item.get_closest_marker("slow_to_emulate"):
            return True
    return item.get_closest_marker("slow") is not None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not is_left_to_the_sweep(item)]
    if config.getoption("targets"):
        items[:] = [item for item in items if "target" in item.fixturenames]


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk the model libraries.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def target(request):
    """Runs the test on one named back end, with its device as the default."""
    if reason := targets.why_unusable(request.param):
        (pytest.fail if request.config.getoption("targets") else pytest.skip)(reason)
    with targets.use(request.param) as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_tensors_count(request, monkeypatch):
    if not request.node.get_closest_marker("default_sizes"):
        monkeypatch.setattr(sites, "FEWEST_ELEMENTS", 0)
        monkeypatch.setattr(norms, "FEWEST_IN_A_CHANNEL", 0)
        monkeypatch.setattr("fused_act._core.norms.FEWEST_IN_A_PLANE", 0)
        monkeypatch.setattr(packing, "FEWEST_ELEMENTS", 16)
        monkeypatch.setattr(scope, "FEWEST_SPARED_BYTES", 0)
