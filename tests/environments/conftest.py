import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec


@pytest.fixture
def register_env(monkeypatch):
    """A function that registers an environment for this test, and returns its id."""

    def register(entry_point, max_episode_steps=None, **kwargs):
        spec = EnvSpec("Custom-v0", entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


@pytest.fixture
def register_game(monkeypatch):
    """A function that registers Breakout with other options, and returns its id."""

    def register(spec_fields=None, **kwargs):
        base = gym.spec("ALE/Breakout-v5")
        spec = EnvSpec(
            "Game-v0", base.entry_point, kwargs=base.kwargs | kwargs, **spec_fields or {}
        )
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register
