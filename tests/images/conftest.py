"""The store and the registry client: `tests/rig registry -- pytest tests/images`."""

import os

import pytest

import sandboxer


@pytest.fixture(autouse=True)
def broker(tmp_path, monkeypatch):
    if "SANDBOXER_TEST_REGISTRY" not in os.environ:
        pytest.skip("these need `tests/rig registry`, whose network has no way out")
    monkeypatch.setenv("SANDBOXER_STATE_DIR", str(tmp_path / "state"))
    for name in ("XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    broker = sandboxer.Broker()
    yield broker
    for status in broker.list():
        broker.destroy(status.sandbox_id)


@pytest.fixture
def unchanged(broker, tmp_path):
    """Call it to check that the store still has nothing."""

    def check():
        assert broker.images() == []
        assert list(tmp_path.glob("state/images/*/*")) == []

    return check
