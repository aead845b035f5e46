import os

import pytest
from miniatures import Miniatures

from graphkiln.toolchain.options import OPTIONS


@pytest.fixture(autouse=True)
def no_options_in_the_environment(monkeypatch):
    for name in {option.variable for option in OPTIONS.values()} & os.environ.keys():
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def make(tmp_path_factory):
    return Miniatures(tmp_path_factory.mktemp)
