"""A grid world, as an example of a custom environment.

Write a `gymnasium.Env`, register it, and pass it as `module:EnvId`:

    python sac_discrete_pendulum.py --env-id examples.grid_world:GridWorld2-v0

The number in the id, 1 to 3, is the number of moves in one action.
"""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np

GRID_SIZE = 11
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class GridWorld(gym.Env):
    """Reach a random goal cell. The reward is -0.05 for each move, plus 10 at the goal.

    An action is a sequence of moves, which ends early at the goal. Walls block moves.
    """

    def __init__(self, moves_per_action: int) -> None:
        self.move_sequences = list(itertools.product(MOVES, repeat=moves_per_action))
        self.action_space = gym.spaces.Discrete(len(self.move_sequences))
        position_space = gym.spaces.Box(0, GRID_SIZE - 1, (2,), np.int64)
        self.observation_space = gym.spaces.Dict(agent=position_space, goal=position_space)

    def get_observation(self) -> dict[str, np.ndarray]:
        return {"agent": self.agent.copy(), "goal": self.goal.copy()}  # callers keep the arrays

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)  # seeds self.np_random, this environment's RNG
        cell_indices = self.np_random.choice(GRID_SIZE * GRID_SIZE, 2, replace=False)
        self.agent, self.goal = np.transpose(np.divmod(cell_indices, GRID_SIZE))
        return self.get_observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        reward = 0.0
        for move in self.move_sequences[action]:
            self.agent = np.clip(self.agent + move, 0, GRID_SIZE - 1)
            reward -= 0.05
            if (self.agent == self.goal).all():
                return self.get_observation(), reward + 10, True, False, {}
        return self.get_observation(), reward, False, False, {}


for move_count in 1, 2, 3:  # Gymnasium adds the time limit, and reports it as `truncated`
    gym.register(
        f"GridWorld{move_count}-v0",
        entry_point=f"{__name__}:GridWorld",
        max_episode_steps=60 // move_count,
        kwargs={"moves_per_action": move_count},
    )
