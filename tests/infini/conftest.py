import pytest


@pytest.fixture
def device():
    return "infini:cpu"
