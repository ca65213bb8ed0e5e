"""Estimate the most steps per second that this CPU could give, whatever the code.

    python benchmarks/roofline.py

The estimate adds the environments' time to the networks' arithmetic at the speed of one large
matrix product.
"""

import itertools
import timeit
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from runner import print_machine

# Operations per frame stack. A backward pass costs two forward passes, less the pixels' gradient.
FIRST_LAYER, ENCODER, HIDDEN = 6.55e6, 15.47e6, 3.21e6
PPO, RAINBOW = ENCODER + HIDDEN, ENCODER + 4 * HIDDEN + 0.73e6  # two heads, with mu and sigma
FLOPS_PER_STEP = {  # acting, plus the step's fraction of the updates
    "ppo_atari": ("breakout", PPO + 4 * (3 * PPO - FIRST_LAYER)),
    "rainbow_atari": ("space_invaders", RAINBOW + 8 * (5 * RAINBOW - FIRST_LAYER)),
}


def measure_seconds(function: Callable[[], object], call_count: int) -> float:
    return min(timeit.repeat(function, number=call_count, repeat=3)) / call_count


def measure_peak_flops() -> float:
    has_bfloat16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
    matrix = torch.randn(1024, 1024, dtype=torch.bfloat16 if has_bfloat16 else torch.float32)
    return 2 * 1024**3 / measure_seconds(lambda: matrix @ matrix, 10)


def time_emulator_step(game: str, num_envs: int = 64) -> float:
    emulator = AtariVectorEnv(game, num_envs, repeat_action_probability=0)
    emulator.reset(seed=0)
    seconds = measure_seconds(lambda: emulator.step(np.random.randint(4, size=num_envs)), 50)
    return seconds / num_envs


def time_env_step(env_id: str) -> float:
    env, actions = gym.wrappers.Autoreset(gym.make(env_id)), itertools.cycle(range(2))
    env.reset(seed=0)
    return measure_seconds(lambda: env.step(next(actions)), 10_000)


def main() -> None:
    print_machine()
    peak_flops = measure_peak_flops()
    print(f"matrix products: {peak_flops / 1e9:,.0f} GFLOP/s")
    for script, (game, flops) in FLOPS_PER_STEP.items():
        emulator_seconds = time_emulator_step(game)
        print(
            f"{script}.py: {1 / (emulator_seconds + flops / peak_flops):,.0f} steps/s, from"
            f" {flops / 1e6:,.0f} MFLOP per step and {1 / emulator_seconds:,.0f} emulator steps/s"
        )
    for env_id in "LunarLander-v3", "CartPole-v1":
        print(f"{env_id} alone: {1 / time_env_step(env_id):,.0f} steps/s")


if __name__ == "__main__":
    main()
