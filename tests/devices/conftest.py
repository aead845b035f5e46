import ctypes
import json

import hidden
import hidden_operators
import pytest
import stand_ins

import graphkiln.devices


@pytest.fixture(scope="session")
def hidden_library(tmp_path_factory):
    return hidden.build(tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def device(hidden_library, tmp_path_factory, monkeypatch):
    """The name of the test plugin's device, which stands in for the installed plugin."""
    plugin = graphkiln.devices.Plugin(hidden_library)
    monkeypatch.setattr(graphkiln.devices, "installed_plugin", lambda: plugin)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    hidden_operators.launched.clear()
    return "hidden"


@pytest.fixture
def equip(device, tmp_path, monkeypatch):
    """Changes the device's operators. See hidden_operators.py for the settings."""

    def apply(**settings):
        monkeypatch.setenv("HIDDEN_OPERATORS", json.dumps(settings))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    return apply


@pytest.fixture
def stand_in(device, tmp_path_factory, monkeypatch):
    """Makes the device stand in for one of stand_ins.PREFIXES, whose trials run once a session."""

    def apply(prefix):
        monkeypatch.setenv("HIDDEN_OPERATORS", json.dumps(stand_ins.settings(prefix)))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / prefix))
        return device

    return apply


class Counters(ctypes.Structure):
    """Totals for the process, which a test may reset. `calls` leaves out what a replay runs."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("uploaded_bytes", "downloaded_bytes", "allocations", "live_bytes", "replays"),
            *("prepared", "calls", "recordings", "failed_recordings", "drains"),
        )
    )


@pytest.fixture
def counters(hidden_library):
    return Counters.in_dll(ctypes.CDLL(hidden_library), "hidden_counters")
