import pytest
from probe_envs import FakeAtariVectorEnv, TruncatedEnv
from registry import ATARI_SCRIPTS
from support import make_smoke_args


@pytest.fixture
def make_trainer():
    """A function that builds a script's Trainer from its smoke flags and overrides."""
    trainers = []

    def make_trainer(script, **flags):
        trainers.append(script.Trainer(make_smoke_args(script, **flags)))
        return trainers[-1]

    yield make_trainer
    for trainer in trainers:
        trainer.envs.close()


@pytest.fixture
def patch_emulator(monkeypatch):
    """A function that replaces ALE with a probe environment in the Atari scripts."""

    def patch_emulator(env_class, **options):
        def make_emulator(args, num_envs, **_):
            return FakeAtariVectorEnv(env_class, num_envs, **options)

        for script in ATARI_SCRIPTS:
            monkeypatch.setattr(script, "make_emulator", make_emulator)

    return patch_emulator


@pytest.fixture
def fake_emulator(patch_emulator):
    """Two actions, a time limit of 6 steps, and pixels that count the episode's frames from 1."""
    patch_emulator(TruncatedEnv, pixel_value=lambda env: 1 + env.step_count)
