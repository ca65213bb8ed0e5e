"""Environments such as users write, and the spaces that each script takes."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from registry import get_record

ASYMMETRIC_BOX = spaces.Box(np.array([[0, -3.0]]), np.array([[0.1, 7.0]]), dtype=np.float64)
OFFSET_DISCRETE = spaces.Discrete(3, start=1)
UNIT_BOX = spaces.Box(-1, 1, (2,))


def get_action_space(script):
    takes_box = get_record(script).actions & {"continuous", "grid"}
    return ASYMMETRIC_BOX if takes_box else OFFSET_DISCRETE


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class ActionValidatingEnv(gym.Env):
    """Random observations, and a reward of 1 in each of 9 steps. An invalid action raises."""

    def __init__(self, observation_space=UNIT_BOX, action_space=OFFSET_DISCRETE):
        self.observation_space, self.action_space = observation_space, action_space

    def get_observation(self):
        return self.observation_space.sample()

    def get_reward(self, action):
        return np.float32(1)

    def get_info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), self.get_info()

    def step(self, action):
        assert action in self.action_space
        self.step_count += 1
        reward = self.get_reward(action)
        return self.get_observation(), reward, np.False_, self.step_count == 9, self.get_info()
