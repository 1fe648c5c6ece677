import gc
import http.server
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from framework.config import declared
from framework.config.plugins import import_plugins
from framework.distributed.environment import _CLUSTER_VARIABLES
from framework.registry.registry import registries
from tests import simulated_cuda
from tests.block_files import write_blocks
from tests.coco_files import write_split
from tests.runs import BLOCKS, REPOSITORY, TOY, config

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Else it also draws the literals of whichever modules are loaded, so a test's examples depend on the tests before it.
providers._get_local_constants = lambda: providers._local_constants

if simulated_cuda.is_active():
    os.environ.update(simulated_cuda.environment(os.environ[simulated_cuda.COUNT_VARIABLE]))
    simulated_cuda.install_if_asked()

# Tests run two at a time, and threads that wait for a busy core are far slower than one.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a hundred new interpreters compiles the package again
import_plugins([str(TOY.with_name(name)) for name in ("toy_plugin.py", "blocks_plugin.py", "scale_plugin.py")])

_DATA = os.environ.get("VISIONRIG_TEST_DATA") and Path(os.environ["VISIONRIG_TEST_DATA"]).resolve()


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not go through the libraries


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # nor through those that a test has imported since


@pytest.fixture(autouse=True)
def hazard_file(tmp_path_factory, monkeypatch):
    """Fails a test in which any process had a stream hazard on the simulated GPU."""
    if not simulated_cuda.is_active():
        yield None
        return
    (file := tmp_path_factory.mktemp("hazards") / "hazards.txt").touch()
    monkeypatch.setenv(simulated_cuda.HAZARDS_VARIABLE, str(file))
    yield file
    gc.collect()  # some hazards show when a tensor is freed
    assert file.read_text() == ""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VISIONRIG_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    for name in ("VISIONRIG_DATASETS", "PROCESSOR", *_CLUSTER_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _forgets_its_plugins(tmp_path_factory):
    """Undoes what a test registers, so that two tests can use one name in any order."""
    declared.import_built_in_keys()
    tables = [(each._plugins, dict(each._plugins)) for each in (declared, *registries().values())]
    imported = set(sys.modules)
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
    folders = (tmp_path_factory.getbasetemp(), REPOSITORY / "tests", REPOSITORY / "projects")
    for name in sys.modules.keys() - imported:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and not name.startswith("tests.") and any(map(Path(file).is_relative_to, folders)):
            del sys.modules[name]  # so that the next test to name this plugin registers it again


@pytest.fixture
def real_data():
    return _DATA


@pytest.fixture
def toy():
    """The toy config, with overrides."""
    return lambda *overrides: config(TOY, *overrides)


@pytest.fixture
def coco(tmp_path):
    for split in ("train2017", "val2017"):
        write_split(tmp_path / "coco", split)
    return tmp_path / "coco"


@pytest.fixture
def blocks(tmp_path):
    """The config of a tiny detector on generated blocks, with overrides."""
    write_blocks(tmp_path / "blocks")
    return lambda *overrides: config(BLOCKS, *overrides)


class _Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers.get("Range")))
        server.authorization = self.headers.get("Authorization")
        if self.path not in server.files:
            return self.send_error(404)
        content, start = server.files[self.path], 0
        if server.honours_ranges and self.headers.get("Range"):
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            if start >= len(content):
                return self.send_error(416)
        self.send_response(206 if start else 200)
        if server.sends_length:
            self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : server.breaks_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """A local HTTP server of `files`, which hangs up after `breaks_at` bytes if that is set."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Files) as httpd:
        httpd.files, httpd.requests, httpd.breaks_at = {}, [], None
        httpd.honours_ranges = httpd.sends_length = True
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()
