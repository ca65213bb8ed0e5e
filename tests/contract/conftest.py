import pytest
from contract_envs import FakeEmulator
from registry import ATARI_SCRIPTS


@pytest.fixture
def fake_emulator(monkeypatch):
    """Replace ALE, whose ROM loading would take most of the time of a smoke run."""
    for script in ATARI_SCRIPTS:
        monkeypatch.setattr(script, "AtariVectorEnv", FakeEmulator)
