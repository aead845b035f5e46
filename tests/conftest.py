import functools
import os
import signal
from typing import NamedTuple

import pytest

from graphkiln import cli


@functools.cache
def hub_failure():
    try:
        import huggingface_hub

        url = huggingface_hub.hf_hub_url("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        huggingface_hub.get_hf_file_metadata(url, timeout=10)
    except Exception as error:
        return error
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("CI") and hub_failure():
        pytest.skip(f"needs the model hub, which is unreachable: {hub_failure()}")


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report, config):
    """With -q only failures get a letter: the dots would fill several screens."""
    category, letter, word = yield
    return category, letter if report.failed or config.option.verbose >= 0 else "", word


@pytest.fixture(autouse=True, scope="session")
def hear_ctrl_c():
    """A shell's background job ignores SIGINT, and so would the commands that tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def check_memory(request, monkeypatch):
    """Property tests run with poisoned and guarded buffers."""
    is_property = hasattr(getattr(request, "function", None), "hypothesis")
    if is_property or "seed" in request.fixturenames:
        monkeypatch.setenv("GRAPHKILN_CHECK_MEMORY", "1")


@pytest.fixture(autouse=True)
def check_rules(request, monkeypatch):
    """A built-in rule that raises fails the test, unless the model is broken on purpose."""
    if request.path.parent.name != "fuzz":
        monkeypatch.setenv("GRAPHKILN_CHECK_RULES", "1")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs `graphkiln WORD...` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = cli.main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capfd.readouterr())

    return run
