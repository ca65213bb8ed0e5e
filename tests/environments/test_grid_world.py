"""The example environment."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import run_smoke_training

import sac_discrete_pendulum
from examples.grid_world import GridWorld


def test_moves_stop_at_a_wall_and_at_the_goal():
    env = GridWorld(moves_per_action=3)
    assert env.reset(seed=0)[0] in env.observation_space
    env.agent, env.goal = np.array([1, 5]), np.array([2, 5])
    obs, *rest, _ = env.step(0)  # up three times
    assert (obs["agent"].tolist(), *rest) == ([0, 5], pytest.approx(-0.15), False, False)
    assert env.step(21)[1:3] == (pytest.approx(9.9), True)  # down three times


@pytest.mark.parametrize(
    ("env_id", "action_count", "time_limit"),
    [("GridWorld1-v0", 4, 60), ("GridWorld2-v0", 16, 30), ("GridWorld3-v0", 64, 20)],
)
def test_each_id_passes_the_gymnasium_checker(env_id, action_count, time_limit):
    env = gym.make(env_id)
    assert (env.action_space.n, env.spec.max_episode_steps) == (action_count, time_limit)
    check_env(env.unwrapped)


def test_documented_id_trains():
    env_id = "examples.grid_world:GridWorld2-v0"
    assert run_smoke_training(sac_discrete_pendulum, "run", env_id=env_id).report["step"] == 96
