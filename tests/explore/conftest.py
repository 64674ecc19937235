import pytest
from sweep_studies import Logged

from npusim import registry


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Where `sweep_studies.Logged` notes the points that run."""
    path = tmp_path / "log.txt"
    path.touch()
    monkeypatch.setenv("NPUSIM_TEST_LOG", str(path))
    monkeypatch.setitem(registry._registered["schedulers"], "logged", Logged)
    return path
