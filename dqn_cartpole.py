# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = ["filelock>=3.32.7", "gymnasium[classic-control]>=1.4", "numpy>=2.5.5",
#     "pillow>=13.1", "psutil>=7.2.2", "pydantic>=2.14.4", "tensorboard>=2.22", "torch>=2.16",
#     "tqdm>=4.70.2", "tyro>=1.0.17"]
# ///
"""Deep Q-network (DQN) for vector observations. https://doi.org/10.1038/nature14236

Act epsilon-greedily and store each transition in a replay buffer. Fit Q(s, a) on random batches to
the reward plus the discounted value of the next state, which a periodic copy of the network gives.

    python dqn_cartpole.py --env-id CartPole-v1 --run-dir runs/dqn   # train
    python dqn_cartpole.py --run-dir runs/dqn                        # resume
    python dqn_cartpole.py --run-dir runs/dqn --eval-only --capture-video

Differences from Mnih et al. 2015, each with the flag that turns it off:

- Double Q-learning, from van Hasselt et al. 2016, arXiv:1509.06461 (--no-double).
- Targets sum several rewards before they bootstrap (--n-step 1).
- Observations are normalized by their running mean and variance (--no-norm-obs).
- The hidden layers use LayerNorm (--no-layer-norm).
- TD errors are clipped only when they are large (--huber-delta 1).
- The learning rate is annealed (--no-anneal-lr), and the gradient is clipped (--max-grad-norm 1e9).
- Several environments step together (--num-envs 1).
- Evaluation is greedy (--eval-policy sample).

The optimizer is Adam, not RMSProp, and a truncated episode bootstraps from the value of its last
state. rainbow_atari.py has the paper's convolutional network and reward clipping.

Action masks are ignored; ppo_cartpole.py applies them.

Shapes: N environments, B batch size, D observation size, A actions, n steps in a return.
"""

from __future__ import annotations

import copy
import math
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

PositiveInt = Annotated[int, Field(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**12)]
EnvCount = Annotated[int, Field(ge=1, le=4096)]
ThreadCount = Annotated[int, Field(ge=1, le=1024)] | Literal["auto"]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Directory = Annotated[Path, AfterValidator(Path.expanduser)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    """Train DQN. One step is one action in one environment."""

    env_id: str = "CartPole-v1"  # Gymnasium id; module:EnvId imports the module first.
    seed: NonNegativeInt = 1  # Seed for weight initialization, environments and sampling.
    total_timesteps: PositiveInt = 60_000  # Length of the run and of the annealing schedules.
    num_envs: EnvCount = 16  # Number of parallel environments; the replay ratio is unaffected.
    buffer_size: PositiveInt = 200_000  # Replay capacity in steps.
    learning_starts: NonNegativeInt = 1000  # Steps before the first update.
    train_frequency: PositiveInt = 16  # Steps between updates.
    target_network_frequency: PositiveInt = 250  # Steps between target network copies.
    batch_size: PositiveInt = 128  # Transitions per update.
    start_e: Fraction = 1.0  # Initial epsilon, the probability of a random action.
    end_e: Fraction = 0.02  # Final epsilon.
    exploration_fraction: PositiveFraction = 0.2  # Part of the run in which epsilon is annealed.
    gamma: Fraction = 0.995  # Discount factor.
    n_step: Annotated[int, Field(ge=1, le=1000)] = 5  # Rewards in each target before it bootstraps.
    double: bool = True  # Select the next action with the online network.
    huber_delta: PositiveFloat = 10  # TD error above which the loss is linear, not quadratic.
    learning_rate: PositiveFraction = 2e-3  # Initial learning rate.
    anneal_lr: bool = True  # Anneal --learning-rate linearly to 0.
    max_grad_norm: PositiveFloat = 10  # Maximum L2 norm for gradient clipping.
    norm_obs: bool = True  # Normalize observations by their running mean and variance.
    layer_norm: bool = True  # Apply LayerNorm in the hidden layers.
    hidden_size: PositiveInt = 128  # Units in each of the two hidden layers.

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON object for the environment.
    vectorization_mode: Literal["sync", "async"] = "sync"  # async uses a process per environment.
    train_max_steps: PositiveInt | None = None  # Truncate training episodes at this length.
    eval_every: PositiveInt = 250_000  # Evaluation interval in steps. A final one always runs.
    eval_policy: Literal["greedy", "sample"] = "greedy"  # Action selection in evaluation.
    eval_max_steps: PositiveInt = 10_000  # Evaluation time limit, if none is registered.
    device: str = "auto"  # cpu, cuda or cuda:N; auto is cpu, which is faster for small networks.
    num_threads: ThreadCount = "auto"  # Torch threads; auto is 1, the fastest for small MLPs.

    run_dir: Directory | None = None  # Where to write (default: new, in runs/), or a run to resume.
    init_from: Directory | None = None  # Run directory whose agent a new run starts from.
    stop_at: PositiveInt | None = None  # Evaluate and exit once this step is reached.
    eval_only: bool = False  # Evaluate the agent in --run-dir without training.
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # Per evaluation; 0 disables it.
    capture_video: bool = False  # Record each evaluation's first episode to videos/step-N.gif.
    log_every: PositiveInt = 1000  # TensorBoard logging interval in steps.
    save_every: NonNegativeFloat = 60  # Minimum checkpoint interval in seconds.


# Algorithm


class Trainer:
    """The training state and loop. `components` lists what a checkpoint saves and restores."""

    def __init__(self, args: Args) -> None:
        if args.buffer_size < args.num_envs:
            raise UsageError(f"--buffer-size must be at least --num-envs ({args.num_envs})")
        self.args, self.device = args, select_device(args)
        self.envs = Envs(args, args.num_envs)
        torch.manual_seed(args.seed)  # after the environments, whose constructors may seed torch
        self.agent = make_agent(args, self.envs)
        self.target_network = copy.deepcopy(self.agent).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), args.learning_rate, fused=True)
        self.buffer = NStepReplayBuffer(args.buffer_size, args.num_envs, self.envs.obs_shape)
        self.components: dict[str, Any] = {"agent": self.agent, "target": self.target_network}
        self.components |= {"optimizer": self.optimizer, "replay": self.buffer}

    def run_iterations(self, start_step: int = 0) -> Generator[IterationResult]:
        """Algorithm 1 of the paper, N environment steps at a time."""
        args, envs, buffer = self.args, self.envs, self.buffer
        with limit_torch_threads(args.num_threads):
            if start_step == 0:  # the caller may have loaded weights into the agent
                self.update_target_network()
            envs.reset(sample_env_seed(), start_step)
            buffer.truncate_episodes()  # a resumed run does not continue the stored episodes
            for step in range(start_step, args.total_timesteps, args.num_envs):
                progress = step / args.total_timesteps
                exploration_progress = progress / args.exploration_fraction
                epsilon = interpolate_linearly(args.start_e, args.end_e, exploration_progress)
                lr_factor = 1 - progress if args.anneal_lr else 1
                for group in self.optimizer.param_groups:  # each stores its own initial rate
                    group["lr"] = lr_factor * group.setdefault("initial_lr", group["lr"])
                metrics: dict[str, Any] = {
                    "charts/epsilon": epsilon,
                    "charts/learning_rate": args.learning_rate * lr_factor,
                }

                self.collect_transitions(epsilon)
                for env_step in range(step + 1, step + args.num_envs + 1):
                    if env_step > args.learning_starts and env_step % args.train_frequency == 0:
                        batch = buffer.sample(args.batch_size, n_step=args.n_step, gamma=args.gamma)
                        metrics |= self.update_agent(batch)
                    if env_step % args.target_network_frequency == 0:
                        self.update_target_network()
                yield IterationResult(step + args.num_envs, metrics, envs.pop_episodes())

    def collect_transitions(self, epsilon: float) -> None:
        """Take one step in each environment, and store it."""
        obs = self.envs.obs
        self.agent.obs_scale.update_statistics(obs)
        action = self.agent.sample_action(obs, epsilon)
        next_obs, reward, terminated, truncated = self.envs.step(action)
        self.buffer.add(Transition(obs, action, next_obs, reward, terminated, truncated))

    def update_agent(self, batch: Batch) -> dict[str, Tensor]:
        """Take one gradient step."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        batch = Batch._make(tensor.to(self.device, non_blocking=True) for tensor in batch)
        loss, metrics = self.compute_loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
        self.optimizer.step()
        return metrics | {"losses/grad_norm": grad_norm}

    def compute_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The Huber loss of the TD errors, and the metrics to log."""
        with torch.no_grad():
            next_q_values = self.target_network(batch.next_obs)
            selection_q_values = self.agent(batch.next_obs) if self.args.double else next_q_values
            target = compute_td_target(
                batch.reward, batch.discount, next_q_values, selection_q_values
            )
        q_value = gather_action_values(self.agent(batch.obs), batch.action)
        loss = nn.functional.huber_loss(q_value, target, delta=self.args.huber_delta)
        return loss, {"losses/td_loss": loss.detach(), "losses/q_values": q_value.detach().mean()}

    def update_target_network(self) -> None:
        self.target_network.load_state_dict(self.agent.state_dict())


def make_agent(args: Args, envs: Envs) -> Agent:
    agent = Agent(
        envs.obs_shape[0],
        envs.action_size,
        hidden_size=args.hidden_size,
        norm_obs=args.norm_obs,
        layer_norm=args.layer_norm,
    )
    return agent.to(select_device(args))


class IterationResult(NamedTuple):
    step: int  # total environment steps after this iteration
    metrics: dict[str, Any]  # a float or a scalar tensor for each TensorBoard tag
    episodes: list[Episode]  # those that ended in this iteration


class UsageError(Exception):
    """An invalid flag, environment or input file (exit status 2)."""


# Equations


def compute_td_target(
    reward: Tensor,  # [B]
    discount: Tensor,  # [B] 0 after a terminal state
    next_q_values: Tensor,  # [B, A] of the target network, which evaluate the next action
    selection_q_values: Tensor,  # [B, A] which select the next action
) -> Tensor:
    """The regression target [B] of Q(s, a).

    Selection by the target network gives r + gamma max Q (Mnih et al. 2015, algorithm 1). Selection
    by the online network is double Q-learning (van Hasselt et al. 2016), which overestimates less.
    """
    next_action = selection_q_values.argmax(-1)
    return reward + discount * gather_action_values(next_q_values, next_action)


def gather_action_values(values: Tensor, action: Tensor) -> Tensor:
    """Select from each row of `values` [B, A] the entry of `action` [B]."""
    return values.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def interpolate_linearly(start: float, end: float, progress: float) -> float:
    """Go from `start` to `end` as `progress` goes from 0 to 1, and stay at `end`."""
    return start + (end - start) * min(progress, 1)


# Buffer


class Transition(NamedTuple):
    """One step of N environments."""

    obs: Tensor  # [N, ...]
    action: Tensor  # [N, ...]
    next_obs: Tensor  # [N, ...] before autoreset
    reward: Tensor  # [N]
    terminated: Tensor  # [N]
    truncated: Tensor  # [N]


class Batch(NamedTuple):
    """Transitions of up to n steps."""

    obs: Tensor  # [B, D]
    action: Tensor  # [B]
    reward: Tensor  # [B] the sum of up to n discounted rewards
    discount: Tensor  # [B] gamma ** (the number of rewards), or 0 after a terminal state
    next_obs: Tensor  # [B, D] the state that follows those rewards


def sum_discounted_rewards(
    reward: Tensor,  # [B, n] of n consecutive steps
    is_last: Tensor,  # [B, n] true where the sum must not continue to the next step
    *,
    gamma: float,
) -> tuple[Tensor, Tensor]:
    """Return the n-step reward [B] (Hessel et al. 2018, eq. 2) and its number of steps [B]."""
    is_included = is_last.cumsum(1) == is_last  # no earlier step is a last one
    weight = is_included * gamma ** torch.arange(reward.shape[1])
    return (weight * reward).sum(1), is_included.sum(1)


class NStepReplayBuffer:
    """A ring buffer of the latest transitions, sampled uniformly.

    Transition i is stored at index i % size. The next one of its environment is i + num_envs.
    """

    def __init__(
        self,
        size: int,
        num_envs: int,
        obs_shape: tuple[int, ...],
        *,
        action_shape: tuple[int, ...] = (),
        action_dtype: torch.dtype = torch.long,
    ) -> None:
        self.size, self.num_envs, self.added_count = size, num_envs, 0
        self.storage = Transition(
            obs=torch.empty(size, *obs_shape, dtype=torch.float64),
            action=torch.empty(size, *action_shape, dtype=action_dtype),
            next_obs=torch.empty(size, *obs_shape, dtype=torch.float64),
            reward=torch.empty(size),
            terminated=torch.empty(size, dtype=torch.bool),
            truncated=torch.empty(size, dtype=torch.bool),
        )

    def add(self, transition: Transition) -> None:
        indices = np.arange(self.added_count, self.added_count + self.num_envs) % self.size
        for tensor, values in zip(self.storage, transition, strict=True):
            tensor.numpy()[indices] = values.numpy()
        self.added_count += self.num_envs

    def truncate_episodes(self) -> None:
        """End each environment's episode at its newest transition. Call this after a reset."""
        newest = torch.arange(max(self.added_count - self.num_envs, 0), self.added_count)
        self.storage.truncated[newest % self.size] = True

    def sample(self, batch_size: int, *, n_step: int, gamma: float) -> Batch:
        """A return has fewer than `n_step` rewards if its episode or the stored data end first."""
        storage: Any = Transition._make(each.numpy() for each in self.storage)  # faster to index
        oldest = max(self.added_count - self.size, 0)
        first = torch.randint(oldest, self.added_count, (batch_size, 1)).numpy()
        steps = first + self.num_envs * np.arange(n_step)  # [B, n]
        is_newest = steps >= self.added_count - self.num_envs
        indices = np.minimum(steps, self.added_count - 1) % self.size  # never an unwritten index
        is_last = storage.terminated[indices] | storage.truncated[indices] | is_newest
        reward, length = sum_discounted_rewards(
            torch.from_numpy(storage.reward[indices]), torch.from_numpy(is_last), gamma=gamma
        )
        first_indices = indices[:, 0]
        last_indices = indices[np.arange(batch_size), length.numpy() - 1]
        return Batch(
            obs=torch.from_numpy(storage.obs[first_indices]),
            action=torch.from_numpy(storage.action[first_indices]),
            reward=reward,
            discount=gamma**length * torch.from_numpy(~storage.terminated[last_indices]),
            next_obs=torch.from_numpy(storage.next_obs[last_indices]),
        )

    def state_dict(self) -> dict[str, Any]:
        # A slice of a tensor would save its whole storage; a slice of an array does not.
        filled = [torch.from_numpy(tensor.numpy()[: self.added_count]) for tensor in self.storage]
        return {"added": self.added_count, "columns": filled}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.added_count = saved["added"]
        for tensor, values in zip(self.storage, saved["columns"], strict=True):
            tensor[: self.added_count] = values


# Network


class Agent(nn.Module):
    """A Q-network, and the greedy and epsilon-greedy policies of its values."""

    def __init__(
        self,
        obs_size: int,
        num_actions: int,
        *,
        hidden_size: int = 128,
        norm_obs: bool = True,
        layer_norm: bool = True,
    ) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.obs_scale = ObsNormalizer(obs_size, norm_obs)
        self.q_network = nn.Sequential(
            nn.Linear(obs_size, hidden_size),
            nn.LayerNorm(hidden_size) if layer_norm else nn.Identity(),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.LayerNorm(hidden_size) if layer_norm else nn.Identity(),
            nn.ReLU(),
            nn.Linear(hidden_size, num_actions),
        )

    def forward(self, obs: Tensor) -> Tensor:
        """Map `obs` [B, D] to Q-values [B, A]."""
        return self.q_network(self.obs_scale(obs))

    @torch.no_grad()
    def act(self, obs: Tensor | np.ndarray) -> Tensor:
        """Return greedy actions [B], on the CPU."""
        return self(convert_to_tensor(obs)).argmax(-1).cpu()

    def sample_action(self, obs: Tensor, epsilon: float = 0.05) -> Tensor:
        """Return epsilon-greedy actions [B]. The default is the paper's epsilon in evaluation."""
        is_random = torch.rand(len(obs)) < epsilon
        random_action = torch.randint(self.num_actions, (len(obs),))
        return torch.where(is_random, random_action, self.act(obs))


class RunningMeanStd(nn.Module):
    """The mean and variance of all samples so far, as buffers that are saved with the agent."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape, dtype=dtype))
        self.var = nn.Buffer(torch.ones(shape, dtype=dtype))
        self.count = nn.Buffer(torch.tensor(0))

    def update_statistics(self, batch: Tensor) -> None:
        """Merge the moments of `batch` [B, ...] (Chan et al. 1979)."""
        self.count.add_(len(batch))
        batch_weight = torch.div(len(batch), self.count.to(self.mean))
        batch = batch.to(self.mean, non_blocking=batch.is_cpu)
        var, mean = torch.var_mean(batch, 0, correction=0)
        self.var.lerp_(var + (1 - batch_weight) * (mean - self.mean).square(), batch_weight)
        self.mean.lerp_(mean, batch_weight)


class ObsNormalizer(RunningMeanStd):
    """Standardizes in float64, which keeps features with a large offset or a tiny scale."""

    def __init__(self, obs_size: int, is_enabled: bool = True) -> None:
        super().__init__(obs_size, dtype=torch.float64)
        self.is_enabled = is_enabled

    def forward(self, obs: Tensor) -> Tensor:
        if obs.shape[-1:] != self.mean.shape:  # it could broadcast
            raise ValueError(f"obs has shape {list(obs.shape)}: expected [B, {len(self.mean)}]")
        obs = obs.to(self.mean.device, non_blocking=obs.is_cpu)
        if not self.is_enabled:
            return obs.float()
        std = self.var.sqrt()
        is_constant = std <= 1e-14 * self.mean.abs()  # up to rounding; such a feature becomes 0
        return ((obs - self.mean) / std.masked_fill(is_constant, math.inf)).clamp(-10, 10).float()


def convert_to_tensor(values: Any) -> Tensor:
    """An array is copied, because torch rejects negative strides, such as np.flip gives."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


# Environment

# The numeric `info` keys to keep, for `Envs.get_step_info`. Each one slows a step down.
INFO_KEYS: tuple[str, ...] = ()


class Episode(NamedTuple):
    step: int  # total environment steps when it ended
    episode_return: float
    length: int
    truncated: bool  # it ended at a time limit
    is_success: float | None = None  # info["is_success"], if the environment provides it


class Envs:
    """N copies of an environment with same-step autoreset. `obs` [N, ...] is what to act on."""

    def __init__(self, args: Args, num_envs: int, is_evaluation: bool = False) -> None:
        # A worker process has its own registry, so it gets the spec of a registered id.
        spec = gym.registry.get(args.env_id.rpartition(":")[2], args.env_id)
        env_fns: Any = [partial(make_env, args, spec, i, is_evaluation) for i in range(num_envs)]
        # Evaluation resets each episode itself, and a second reset could skip a scenario.
        autoreset_mode = "Disabled" if is_evaluation else "SameStep"
        options: Any = {"copy": False, "autoreset_mode": autoreset_mode}
        self.vector_env: Any
        if args.vectorization_mode == "sync" or is_evaluation:
            self.vector_env = gym.vector.SyncVectorEnv(env_fns, **options)
        else:
            env_fns = [partial(WorkerEnv, env_fn, os.getpid()) for env_fn in env_fns]
            self.vector_env = gym.vector.AsyncVectorEnv(env_fns, **options)
        self.obs_shape = self.vector_env.single_observation_space.shape
        action_space = self.vector_env.single_action_space
        self.action_size, self.decode_action = action_decoder(action_space, args)

    def reset(self, seed: int, step: int = 0) -> None:
        obs, self.info = self.vector_env.reset(seed=seed)
        self.obs, self.step_count = convert_finite("observation", obs), step
        self.episodes: list[Episode] = []

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the next observations before autoreset, rewards, terminated and truncated."""
        env_action = self.decode_action(action.cpu().numpy())
        obs, reward, terminated, truncated, self.info = self.vector_env.step(env_action)
        self.obs = next_obs = convert_finite("observation", obs)
        self.step_count += len(obs)
        done = terminated | truncated
        if done.any():
            summaries = self.get_step_info("episode")[done]
            self.episodes += [Episode(self.step_count, *summary) for summary in summaries]
        if "final_obs" in self.info:  # those rows of `obs` belong to the next episode
            final_obs = obs.copy()
            final_obs[done] = np.stack(self.info["final_obs"][done])
            next_obs = convert_finite("observation", final_obs)
        reward = convert_finite("reward", reward.astype(np.float32))
        return next_obs, reward, torch.from_numpy(terminated), torch.from_numpy(truncated)

    def get_step_info(self, key: str) -> np.ndarray:
        """Return the last step's info[key] [N] from before autoreset, or 0 where it is absent."""
        was_reset = self.info.get("_final_info", np.zeros(len(self.obs), bool))
        final_values = self.info.get("final_info", {}).get(key, 0)
        return np.where(was_reset, final_values, self.info.get(key, 0))

    def pop_episodes(self) -> list[Episode]:
        episodes, self.episodes = self.episodes, []
        return episodes

    def close(self) -> None:
        workers = getattr(self.vector_env, "processes", [])
        for worker in workers:  # Gymnasium's close() would wait for one that is blocked or dead
            worker.terminate()
        for worker in workers:
            worker.join(timeout=5)
            worker.kill()
        self.vector_env.closed |= bool(workers)
        self.vector_env.close()


def convert_finite(name: str, values: np.ndarray) -> Tensor:
    """Copy `values` to a tensor, unless one of them is NaN or infinite."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        index = np.argwhere(~np.isfinite(values))[0].tolist()
        raise FloatingPointError(
            f"{name}{index} is {values[*index]}, in shape {list(values.shape)}"
        )
    return torch.from_numpy(values.copy())


def action_decoder(space: gym.Space, args: Args) -> tuple[int, Callable[[np.ndarray], Any]]:
    """Return the number of actions, and a function from indices [N] to environment actions."""
    if not isinstance(space, Discrete):
        is_continuous = isinstance(space, Box) and space.dtype.kind == "f"
        script = "ppo_pendulum.py" if is_continuous else "ppo_cartpole.py"
        raise UsageError(f"unsupported action space {space}: expected Discrete; try {script}")
    return int(space.n), lambda action: (action + space.start).tolist()


def make_env(args: Args, spec: EnvSpec | str, index: int, is_evaluation: bool) -> gym.Env:
    constructor_seed = 4096 * args.seed + index  # index < 4096
    seed_global_rngs(constructor_seed)
    torch.default_generator.manual_seed(constructor_seed)
    options = copy.deepcopy(args.env_kwargs)  # the constructor may modify nested values
    if is_evaluation and args.capture_video:
        options["render_mode"] = "rgb_array"
    try:
        env = gym.make(spec, **options)
    except gym.error.Error as error:  # an unknown id, or a missing dependency
        raise UsageError(f"--env-id {args.env_id}: {error}") from error
    if not is_evaluation and args.train_max_steps:
        env = gym.wrappers.TimeLimit(env, args.train_max_steps)
    if is_evaluation and not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, args.eval_max_steps)
    return adapt_env(env, args)


def adapt_env(env: gym.Env, args: Args) -> gym.Env:
    """Convert an environment's observations to what the agent takes."""
    return EnvAdapter(env, make_vector_space(env.observation_space))


def make_vector_space(space: gym.Space) -> Box:
    size = 0
    with suppress(NotImplementedError, ValueError):  # a custom or variable-length space
        size = gym.spaces.flatdim(space)
    if not 0 < size <= 20_000:
        raise UsageError(
            f"unsupported observation space {space}: expected at most 20,000 numbers, or uint8 or"
            " [0, 1] images for ppo_cartpole.py or ppo_pendulum.py with --network auto"
        )
    return Box(-np.inf, np.inf, (size,), np.float64)


class EnvAdapter(gym.Wrapper):
    """Seeds an environment, converts its observations to `space`, and records its episodes."""

    def __init__(self, env: gym.Env, space: gym.Space) -> None:
        super().__init__(env)
        self.source_space, self.observation_space = env.observation_space, space
        self.shape, self.dtype = space.shape, space.dtype

    def convert_obs(self, obs: Any) -> np.ndarray:
        if not isinstance(self.source_space, Box):
            obs = gym.spaces.flatten(self.source_space, obs)
        return np.array(obs, self.dtype).reshape(self.shape)

    def select_info(self, info: dict) -> dict[str, Any]:
        return {key: np.array(info[key], float) for key in INFO_KEYS if key in info}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            seed_global_rngs(seed)
            self.unwrapped.np_random = np.random.default_rng(seed)  # reset() may ignore `seed`
            self.unwrapped.action_space.seed(seed + 2**30)  # each gets a different stream
            self.unwrapped.observation_space.seed(seed + 2**31)
        self.episode_return, self.length = 0.0, 0
        obs, info = self.env.reset(seed=seed, options=options)
        if seed is not None and "action_mask" not in INFO_KEYS:
            has_mask_key = "action_mask" in info or (isinstance(obs, dict) and "action_mask" in obs)
            if has_mask_key or self.has_wrapper_attr("action_masks"):
                warnings.warn("the action mask is ignored; use ppo_cartpole.py", stacklevel=1)
        return self.convert_obs(obs), self.select_info(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = reward if isinstance(reward, float) else np.asarray(reward).item()
        terminated, truncated = bool(terminated), bool(truncated and not terminated)
        self.episode_return += reward
        self.length += 1
        used_info = self.select_info(info)
        if terminated or truncated:
            used_info["episode"] = self.summarize_episode(truncated, info)
        return self.convert_obs(obs), reward, terminated, truncated, used_info

    def summarize_episode(self, truncated: bool, info: dict) -> tuple:
        """Return the fields of Episode after `step`, in a type that a worker process can send."""
        # RecordEpisodeStatistics has the return from beneath any reward wrapper.
        episode_return, is_success = self.episode_return, info.get("is_success")
        if isinstance(info.get("episode"), dict):
            episode_return = info["episode"].get("r", episode_return)
        elif truncated and self.has_wrapper_attr("episode_returns"):  # by an outer time limit
            episode_return = self.get_wrapper_attr("episode_returns")
        if is_success is not None:
            is_success = np.asarray(is_success, float).item()
        return np.asarray(episode_return, float).item(), self.length, truncated, is_success


class WorkerEnv(gym.Wrapper):
    """An environment in a worker process, which must neither block nor outlive its parent."""

    def __init__(self, env_fn: Callable[[], gym.Env], parent_pid: int) -> None:
        if os.getpid() != parent_pid:  # the parent builds one too, to read its spaces
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that Gymnasium calls close()
            multiprocessing.current_process().daemon = False  # allows simulator subprocesses
            threading.Thread(target=self.exit_after_parent, daemon=True).start()
            torch.set_num_threads(1)
        super().__init__(env_fn())

    def exit_after_parent(self) -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        time.sleep(2)  # an idle worker closes its environment meanwhile
        os._exit(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            torch.manual_seed(seed)
        return self.call_env(partial(self.env.reset, seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self.call_env(partial(self.env.step, action))

    def call_env(self, method: Callable[[], Any]) -> Any:
        try:
            return method()
        except Exception:  # one that cannot be pickled would deadlock the vector environment
            raise RuntimeError(traceback.format_exc()) from None


def seed_global_rngs(seed: int) -> None:
    """Seed the generators of environments that do not use their own `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def sample_env_seed() -> int:
    """Environment i uses seed + i, so passing --seed directly would correlate seeds 1 and 2."""
    return int(torch.randint(2**30, ()))


# Device and threads


def select_device(args: Args) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name, names = args.device.lower(), ["auto", "cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in names:
        raise UsageError(f"--device {args.device}: expected one of {', '.join(names)}")
    if name in gpus:  # or the optimizer would also use the first GPU
        torch.cuda.set_device(name)
    return torch.device("cpu" if name == "auto" else name)


@contextmanager
def limit_torch_threads(thread_count: int | Literal["auto"] = 1) -> Iterator[None]:
    """auto is 1: torch's threads busy-wait, so one that shares its core stalls the others."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1 if thread_count == "auto" else thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


# ==================================================================================================
# Run support: checkpoints, logs, evaluation and the command line. Nothing above depends on it.
# ==================================================================================================

import hashlib
import importlib
import json
import re
import secrets
import shlex
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from importlib.metadata import version
from typing import IO, Self, get_args

import filelock
import psutil
import tyro
from PIL import Image
from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT_PATH = Path(globals().get("__file__", "notebook"))
FORMAT_VERSION = 2  # of the run directory
EPISODE_ROW = "{},{:.3f},{:.10g},{}\n"  # of episodes.csv
MAX_SAVE_DELAY = 1800  # seconds by which a slow save can postpone the next
UNSAVED_FLAGS = {"run_dir", "stop_at", "eval_only", "device", "num_threads", "compile"}
UNSAVED_FLAGS |= {"vectorization_mode"}
MUTABLE_FLAGS = {"capture_video", "log_every", "save_every", "precision", "eval_episodes"}
MUTABLE_FLAGS |= {"eval_every", "eval_max_steps", "eval_policy"}
# These change what the weights mean, so --init-from needs the source's values.
WEIGHT_FLAGS = {"layer_norm", "activation", "norm_obs", "norm_value", "norm_reward", "dueling"}
WEIGHT_FLAGS |= {"v_min", "v_max", "pad_images"}
RECORDED_PACKAGES = ("torch", "gymnasium", "numpy")
EVAL_METRICS: dict[str, Callable[[Agent, Args], float]] = {}  # logged with each evaluation


def train(args: Args) -> Agent:
    """Return the trained agent with its final `scores`. On a signal, save and raise SystemExit."""
    args = validate_env_flags(args)
    check_update_count(args)
    with closing(Envs(args, 1)) as envs:  # a transition has two float64 observations and 14 bytes
        check_available_memory((16 * envs.obs_shape[0] + 14) * args.buffer_size)
    trainer = Trainer(args)
    with closing(trainer.envs), Run(args, **find_components(trainer)) as run:
        for _result in run.record_iterations(trainer.run_iterations(run.step)):
            pass  # `run` has logged this iteration. Custom code, including `break`, goes here.
        run.save_checkpoint()  # in case the evaluation crashes the process
        trainer.envs.close()  # an environment may allow only one instance at a time
        scores = run.evaluate()
    print_report(run.run_dir, run.step, run.seconds, scores)
    agent: Any = trainer.agent.eval()
    agent.scores = scores
    return agent


def check_update_count(args: Args) -> None:
    first_update_step = (args.learning_starts // args.train_frequency + 1) * args.train_frequency
    if args.total_timesteps < first_update_step:
        raise UsageError(
            f"--total-timesteps {args.total_timesteps} ends before the first update, at step"
            f" {first_update_step}; raise it, or lower --learning-starts or --train-frequency"
        )


def check_available_memory(required_bytes: int) -> None:
    """Compare with the machine's free memory, and with the limit of each enclosing cgroup."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1 or v2
            for directory in Path(group), *Path(group).parents:
                with suppress(OSError, ValueError):
                    limit = Path(f"/sys/fs/cgroup/{controller}{directory}", name).read_text()
                    limits.append(int(limit) - psutil.Process().memory_info().rss)
    if required_bytes > min(limits):
        sizes = f"{required_bytes / 1e9:.3g} GB of memory and {max(min(limits), 0) / 1e9:.3g} GB"
        raise UsageError(f"the replay buffer needs {sizes} is available; lower --buffer-size")


def resolve_env_id(env_id: str) -> str:
    """Return the registered spelling of an id, after importing the module of `module:EnvId`."""
    module, separator, name = env_id.strip().rpartition(":")
    if module:
        sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(f"--env-id {env_id}: {error}") from error
    env_ids = {known_id.lower(): known_id for known_id in gym.registry}
    return module + separator + (name if name in gym.registry else env_ids.get(name.lower(), name))


def validate_env_flags(args: Args) -> Args:
    """Return the flags as they are saved. With --capture-video, fail now if rendering does."""
    env_kwargs = dump_flags(args)["env_kwargs"]  # so that a tuple is a list in every restart
    args = replace(args, env_id=resolve_env_id(args.env_id), env_kwargs=env_kwargs)
    if args.capture_video and not args.eval_only:
        with closing(open_eval_envs(args)) as envs:
            envs.reset(0)
            render_frame(envs)
    return args


def format_run_description(args: Args) -> str:
    return f"{args.env_id} on {select_device(args)}"


def open_eval_envs(args: Args) -> Envs:
    return Envs(args, 1, is_evaluation=True)


def run_episodes(
    agent: Agent, envs: Envs, args: Args, seeds: list[int]
) -> tuple[list[Episode], list]:
    """Run an episode for each seed. With --capture-video, also return the first one's frames."""
    episodes: list[Episode] = []
    frames: list[Image.Image] = []
    for seed in seeds:
        torch.default_generator.manual_seed(seed)
        envs.reset(seed)
        while not envs.episodes:
            if args.capture_video and not episodes and len(frames) < 1000:
                frames.append(render_frame(envs))
            envs.step(select_eval_action(agent, envs, args))
        episodes += envs.episodes
    truncated_count = sum(e.truncated and e.length == args.eval_max_steps for e in episodes)
    if truncated_count:
        print_status(f"warning: {truncated_count} episodes were truncated at --eval-max-steps")
    return episodes, frames


def render_frame(envs: Envs) -> Image.Image:
    frame = np.atleast_3d(envs.vector_env.render()[0])
    if frame.dtype.kind not in "biuf":
        raise UsageError("--capture-video: expected an image from the environment's render()")
    scale = 255 if frame.dtype.kind in "bf" and frame.max() < 2 else 1  # floats are in [0, 1]
    pixels = (scale * frame[..., :3]).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(np.broadcast_to(pixels, (*frame.shape[:2], 3)))
    image.thumbnail((400, 400))
    image.info["fps"] = envs.vector_env.metadata.get("render_fps") or 30
    return image


def select_eval_action(agent: Agent, envs: Envs, args: Args) -> Tensor:
    policy = agent.act if args.eval_policy == "greedy" else agent.sample_action
    return policy(envs.obs)


def find_components(trainer: Trainer) -> dict[str, Any]:
    """Return `components`, and any module, optimizer or parameter that only an attribute holds."""
    components: dict[str, Any] = dict(trainer.components)
    for name, attribute in vars(trainer).items():
        values = list(attribute.values()) if isinstance(attribute, dict) else attribute
        for index, value in enumerate(values if isinstance(values, list | tuple) else [values]):
            if isinstance(value, Tensor) and value.is_leaf and value.requires_grad:
                value = nn.ParameterList([value])  # it shares the tensor's memory
            if hasattr(value, "load_state_dict") and value not in components.values():
                components[f"{name}[{index}]"] = value
    return components


class Run:
    """A locked run directory. It restores `components` on entry, and saves them on any exit.

    A component is anything with `state_dict` and `load_state_dict`. One must be named `agent`.
    """

    def __init__(self, args: Args, **components: Any) -> None:
        if args.eval_only:
            raise UsageError("train() does not take eval_only=True; use main() or load_agent()")
        name = f"{SCRIPT_PATH.stem}-{args.env_id}-{time.strftime('%Y%m%d-%H%M%S')}"
        default_dir = Path("runs", re.sub(r"[^\w-]+", "-", f"{name}-{secrets.token_hex(2)}"))
        self.args, self.components, self.device = args, components, select_device(args)
        self.run_dir, self.step, self.seconds = args.run_dir or default_dir, 0, 0.0
        self.final_step = min(args.total_timesteps, args.stop_at or args.total_timesteps)
        self.episodes: list[tuple[int, float, float, int]] = []  # the rows of episodes.csv
        self.evaluations: dict[int, list[tuple[float, int, int]]] = {}  # of evaluations.csv
        source = SCRIPT_PATH.read_bytes() if SCRIPT_PATH.is_file() else b""
        self.provenance: dict[str, list] = {  # each key's values over all restarts
            "script_sha256": [hashlib.sha256(source).hexdigest()],
            "total_timesteps_history": [args.total_timesteps],
        }
        self.unlogged_metrics: dict[str, float] = {}
        self.unlogged_episodes: list[Episode] = []
        self.defers_signals, self.signal_number = False, 0
        self.eval_envs: Envs | None = None

    def __enter__(self) -> Self:
        config_path, checkpoint_path = self.run_dir / "config.json", self.run_dir / "checkpoint.pt"
        has_work = any(self.run_dir.glob("[!.]*")) and not checkpoint_path.exists()
        if config_path.exists():
            has_work = read_run_file(config_path)["step"] > 0
        if has_work and not checkpoint_path.exists():
            raise UsageError(f"--run-dir {self.run_dir} has files but no checkpoint.pt")
        if self.args.init_from and not has_work:
            self.load_initial_weights(self.args.init_from)
        with ExitStack() as stack:
            try:
                self.run_dir.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.run_dir / ".lock", timeout=0))
            except OSError as error:
                raise UsageError(f"--run-dir {self.run_dir}: {error}") from error
            self.absolute_dir, self.run_dir_stat = self.run_dir.absolute(), self.run_dir.stat()
            if checkpoint_path.exists():
                self.load_checkpoint(checkpoint_path)
            if self.step == 0:
                self.save_checkpoint()
            self.open_logs(stack)
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)  # a closed terminal, unless under nohup
            for number in numbers:
                previous_handler = signal.signal(number, self.handle_signal)
                stack.callback(signal.signal, number, previous_handler)
            self.resources = stack.pop_all()
        self.start_time = time.monotonic() - self.seconds
        self.next_save_time = time.monotonic() + self.args.save_every
        return self

    def __exit__(self, *_error: object) -> None:
        with self.resources, self.defer_signals():
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not abort the save
            self.save_checkpoint()
            self.log_metrics()
            print_status(f"saved at step {self.step:,} in --run-dir {self.run_dir}")

    def record_iterations(self, results: Generator[IterationResult]) -> Iterator[IterationResult]:
        """Log, evaluate and save between `results`, until the final step."""
        with closing(results), ExitStack() as stack:
            while self.step < self.final_step:
                evaluated_step = max(self.evaluations, default=0)
                if self.step // self.args.eval_every > evaluated_step // self.args.eval_every:
                    self.evaluate_during_training(stack)
                if time.monotonic() > self.next_save_time:
                    self.save_checkpoint()
                with self.defer_signals():
                    result = next(results, None)
                    if result is None:
                        break
                    self.record_result(result)
                yield result

    def handle_signal(self, number: int, _frame: object) -> None:
        is_second_ctrl_c = number == self.signal_number == signal.SIGINT
        self.signal_number = number
        if is_second_ctrl_c or not self.defers_signals:
            raise SystemExit(128 + number)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Exit on a signal only at the end of this context, when the state is consistent."""
        self.defers_signals = True
        yield
        self.defers_signals = False
        if self.signal_number:
            raise SystemExit(128 + self.signal_number)

    def get_path(self, name: str = "") -> Path:
        """Return a path to write to, unless another directory has replaced the run's."""
        if not os.path.samestat(self.absolute_dir.stat(), self.run_dir_stat):
            raise OSError(f"--run-dir {self.run_dir} was moved or deleted during training")
        return self.absolute_dir / name

    def open_logs(self, stack: ExitStack) -> None:
        """Both logs drop the entries that followed the checkpoint."""
        self.writer = stack.enter_context(SummaryWriter(self.get_path(), purge_step=self.step + 1))
        self.csv_file = stack.enter_context(self.get_path("episodes.csv").open("w"))
        self.csv_file.write("step,seconds,return,length\n")
        self.csv_file.writelines(EPISODE_ROW.format(*row) for row in self.episodes)
        print_status(f"{format_run_description(self.args)}, in {self.run_dir}")
        self.bar_options: Any = {"initial": self.step, "unit": " steps", "unit_scale": True}
        progress_bar = tqdm(total=self.final_step, delay=1, disable=None, **self.bar_options)
        self.progress_bar = stack.enter_context(progress_bar)
        self.open_time = self.print_time = time.monotonic()

    def record_result(self, result: IterationResult) -> None:
        for tag, metric in result.metrics.items():
            value = self.unlogged_metrics[tag] = float(metric)
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {value} at step {self.step:,}")
        is_log_due = result.step // self.args.log_every > self.step // self.args.log_every
        self.step, self.seconds = result.step, time.monotonic() - self.start_time
        self.unlogged_metrics["charts/SPS"] = self.step / self.seconds
        self.unlogged_episodes += result.episodes
        rows = [(e.step, self.seconds, e.episode_return, e.length) for e in result.episodes]
        self.episodes += rows
        self.csv_file.writelines(EPISODE_ROW.format(*row) for row in rows)
        if is_log_due:
            self.log_metrics()

    def log_metrics(self) -> None:
        """Write each metric's latest value and the new episodes' means, and show the progress."""
        scalars, means = self.unlogged_metrics, summarize_episodes(self.unlogged_episodes)
        self.unlogged_metrics, self.unlogged_episodes = {}, []
        self.write_scalars(scalars | {f"charts/episodic_{name}": v for name, v in means.items()})
        self.csv_file.flush()
        recent_returns = [episode_return for _, _, episode_return, _ in self.episodes[-100:]]
        postfix = f"return {np.mean(recent_returns):.1f}" if recent_returns else ""
        self.progress_bar.set_postfix_str(postfix, refresh=False)
        self.progress_bar.update(self.step - self.progress_bar.n)
        if self.progress_bar.disable and time.monotonic() > self.print_time + 10:  # no terminal
            self.print_time = time.monotonic()
            progress = self.step, self.final_step, self.print_time - self.open_time
            print_status(tqdm.format_meter(*progress, ncols=0, postfix=postfix, **self.bar_options))

    def write_scalars(self, scalars: dict[str, float]) -> None:
        self.get_path()  # the writer appends by path
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()

    def evaluate_during_training(self, stack: ExitStack) -> None:
        """The environment stays open, because closing one can end pygame for all."""
        try:
            if not self.eval_envs and (self.args.eval_episodes or self.args.capture_video):
                with preserve_rng_states(self.device):
                    self.eval_envs = stack.enter_context(closing(open_eval_envs(self.args)))
        except Exception as error:  # the environment may allow only one instance at a time
            print_status(f"warning: evaluation must wait for the end of training: {error!r}")
            self.evaluations[self.step] = []
        else:
            self.evaluate(self.eval_envs)

    def evaluate(self, envs: Envs | None = None) -> dict[str, float]:
        start_time = time.monotonic()
        scores, episodes, frames = evaluate_agent(self.components["agent"], self.args, envs)
        save_video(frames, self.get_path(f"videos/step-{self.step}.gif"))
        self.write_scalars({f"eval/{name}": score for name, score in scores.items()})
        rows = [(e.episode_return, e.length, int(e.truncated)) for e in episodes]
        self.evaluations[self.step] = rows or self.evaluations.get(self.step, [])
        self.start_time += time.monotonic() - start_time  # `seconds` excludes evaluation
        return scores

    def save_checkpoint(self) -> None:
        start_time, state = time.monotonic(), {}
        for name, component in self.components.items():
            state[name] = make_serializable(component.state_dict(), name)
            weights = state[name].values() if isinstance(component, nn.Module) else []
            if not all(weight.isfinite().all() for weight in weights):
                raise FloatingPointError(f"a weight of {name} is not finite at step {self.step:,}")
        header = {"script": SCRIPT_PATH.name, "format": FORMAT_VERSION, "step": self.step}
        header |= {"args": dump_flags(self.args), "seconds": self.seconds} | self.provenance
        checkpoint = {"state": state, "episodes": self.episodes, "random": torch.get_rng_state()}
        if self.device.type == "cuda":
            checkpoint["cuda_random"] = torch.cuda.get_rng_state(self.device)
        for name, body in ("checkpoint.pt", checkpoint), ("agent.pt", {"agent": state["agent"]}):
            with write_atomically(self.get_path(name), "wb") as file:
                torch.save(header | body | {"evaluations": self.evaluations}, file)
        with write_atomically(self.get_path("config.json"), "w") as file:
            versions = {name: version(name) for name in RECORDED_PACKAGES}
            json.dump(header | {"versions": versions}, file, indent=2)
        with write_atomically(self.get_path("evaluations.csv"), "w") as file:
            file.write("step,return,length,truncated\n")
            for step, rows in self.evaluations.items():
                file.writelines("{},{:.10g},{},{}\n".format(step, *row) for row in rows)
        delay = min(100 * (time.monotonic() - start_time), MAX_SAVE_DELAY)  # 1% of the time
        self.next_save_time = time.monotonic() + max(self.args.save_every, delay)

    def load_checkpoint(self, path: Path) -> None:
        saved = read_run_file(path)
        if saved["script"] != SCRIPT_PATH.name:
            raise UsageError(f"{path} belongs to {saved['script']}; resume it with that script")
        if saved["step"] == 0:  # any flag may change, but the saved ones would hide a new preset
            check_saved_flags(self.args, saved, vars(self.args).keys() - {"preset"})
            return
        check_saved_flags(self.args, saved, MUTABLE_FLAGS)
        for name, component in self.components.items():
            if name in saved["state"]:
                load_state(component, saved["state"][name], path)
            else:
                print_status(f"warning: {name} starts anew, because {path} lacks it")
        self.step, self.seconds = saved["step"], saved["seconds"]
        self.episodes, self.evaluations = saved["episodes"], saved["evaluations"]
        for name, values in self.provenance.items():
            new_values = values if self.step < self.final_step else []
            self.provenance[name] = list(dict.fromkeys(saved[name] + new_values))
        torch.set_rng_state(saved["random"])
        if "cuda_random" in saved and self.device.type == "cuda":
            torch.cuda.set_rng_state(saved["cuda_random"], self.device)

    def load_initial_weights(self, source_dir: Path) -> None:
        """Load the agent, and any other trainable network if there is a checkpoint."""
        path = source_dir / "checkpoint.pt"
        saved = read_run_file(source_dir / "agent.pt")
        check_saved_flags(self.args, saved, vars(self.args).keys() - WEIGHT_FLAGS)
        for name, module in self.components.items():
            if not isinstance(module, nn.Module):
                continue
            if name == "agent":
                load_state(module, saved["agent"], source_dir)
            elif any(p.requires_grad for p in module.parameters()) and path.exists():
                state = read_run_file(path)["state"].get(name, module.state_dict())
                load_state(module, state, path)
            for key, buffer in module.named_buffers():
                if key.startswith(("value_scale.", "reward_statistics.")):
                    buffer.zero_()  # the new task's rewards may have another scale


@torch.no_grad()
def evaluate_agent(agent: Agent, args: Args, envs: Envs | None = None) -> tuple[dict, list, list]:
    """Return the scores, episodes and video frames, from seeds that depend only on --seed."""
    if not (args.eval_episodes or args.capture_video):
        return {}, [], []
    print_status(f"evaluating {args.eval_episodes} episodes")
    with preserve_rng_states(select_device(args)), eval_mode(agent), limit_torch_threads(1):
        torch.manual_seed(int(np.random.SeedSequence(args.seed).generate_state(1)[0]))
        seeds = torch.randint(2**30, (max(args.eval_episodes, 1),)).tolist()
        with nullcontext(envs) if envs else closing(open_eval_envs(args)) as envs:
            episodes, frames = run_episodes(agent, envs, args, seeds)
        scores = summarize_episodes(episodes)
        scores["return_std"] = float(np.std([episode.episode_return for episode in episodes]))
        scores |= {name: float(compute(agent, args)) for name, compute in EVAL_METRICS.items()}
    return (scores, episodes, frames) if args.eval_episodes else ({}, [], frames)


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Apply `network.eval()`, then restore each module's own mode."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


@contextmanager
def preserve_rng_states(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def summarize_episodes(episodes: list[Episode]) -> dict[str, float]:
    samples: dict[str, list] = {
        "return": [episode.episode_return for episode in episodes],
        "length": [episode.length for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
        "success_rate": [e.is_success for e in episodes if e.is_success is not None],
    }
    return {name: float(np.mean(values)) for name, values in samples.items() if values}


def save_video(frames: list[Image.Image], path: Path) -> None:
    """Write a GIF at the frame rate in the first frame's `info`."""
    if frames:
        duration = 10 * max(round(100 / frames[0].info["fps"]), 2)  # GIF's unit is 10 ms
        resized = (frame.resize(frames[0].size) for frame in frames)
        first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in resized)
        path.parent.mkdir(exist_ok=True)
        with write_atomically(path, "wb") as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)


def print_status(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not change the exit status
        tqdm.write(message, file=sys.stderr)


def print_report(run_dir: Path, step: int, seconds: float, scores: dict[str, float]) -> None:
    report = {"run_dir": str(run_dir), "step": step, "seconds": seconds}
    report |= {"steps_per_second": step / seconds if step else None, "eval_return": None}
    print(json.dumps(report | {f"eval_{name}": v for name, v in scores.items()}), flush=True)


def make_serializable(state: Any, name: str) -> Any:
    """Return `state` in the types that `torch.load(weights_only=True)` reads without a GPU."""
    if isinstance(state, dict):
        return {make_serializable(k, name): make_serializable(v, name) for k, v in state.items()}
    if type(state) in (list, tuple):
        return type(state)(make_serializable(value, name) for value in state)
    if isinstance(state, Tensor):
        return state.cpu()
    if isinstance(state, np.generic | Path):
        return str(state) if isinstance(state, Path) else state.item()
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state
    raise UsageError(f"cannot save a {type(state).__name__} in {name}; use a tensor or a list")


@contextmanager
def write_atomically(path: Path, mode: str) -> Iterator[IO[Any]]:
    """Yield a temporary file that replaces `path` once it is complete and on the disk."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        with temporary_path.open(mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_run_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".json":
            saved = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not verify checksums
                    raise zipfile.BadZipFile("a checksum does not match")
            saved = torch.load(path, map_location="cpu", weights_only=True)
        is_older = saved["format"] < FORMAT_VERSION
    except Exception as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if saved["format"] != FORMAT_VERSION:
        migration = f"run python tools/migrate.py {shlex.quote(str(path.parent))}"
        advice = migration if is_older else "update this script"
        raise UsageError(f"{path} has format {saved['format']}, not {FORMAT_VERSION}; {advice}")
    return saved


def load_state(component: Any, state: dict[str, Any], path: Path) -> None:
    try:
        component.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        message = f"{path} does not fit this script and its flags: {error}"
        raise UsageError(
            f"{message}\nA run of an older release may need tools/migrate.py"
        ) from error


def dump_flags(args: Args) -> dict[str, Any]:
    flags = {name: value for name, value in vars(args).items() if name not in UNSAVED_FLAGS}
    return to_jsonable_python(flags, fallback=np.generic.item)


def check_saved_flags(args: Args, saved: dict[str, Any], mutable_flags: set[str]) -> None:
    """The other flags must have their saved values, though a run may become longer."""
    saved_flags = dump_flags(Args()) | to_jsonable_python(saved["args"])  # it may predate a flag
    for name, value in dump_flags(args).items():
        expected = saved_flags[name]
        is_extension = name == "total_timesteps" and value > expected
        if value != expected and name not in mutable_flags and not is_extension:
            raise UsageError(f"--{name.replace('_', '-')} {value}: the saved run has {expected}")


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Precedence: `argv`, then the run in --run-dir, then --preset, then the defaults in Args."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def make_parser(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        """Accept 1e6 for an integer, JSON for a dict, and a choice in any letter case."""
        choices = {str(choice).lower(): choice for choice in get_args(info.type)}
        parsers: dict[Any, tuple[str, Callable[[list[str]], Any]]] = {
            int: ("INT", lambda tokens: float(tokens[0])),
            dict: ("JSON", lambda tokens: json.loads(tokens[0])),
            Literal: ("|".join(choices), lambda tokens: choices.get(tokens[0].lower(), tokens[0])),
        }
        if (info.type_origin or info.type) in parsers:
            metavar, parse = parsers[info.type_origin or info.type]
            return tyro.constructors.PrimitiveConstructorSpec(
                1, metavar, parse, is_instance=lambda _: True, str_from_instance=lambda v: [str(v)]
            )

    cli_args = tyro.cli(Args, args=argv, registry=registry)
    flags = {name: value for name, value in vars(cli_args).items() if name == "preset"}
    saved_name = "agent.pt" if cli_args.eval_only else "config.json"
    if cli_args.run_dir and (cli_args.run_dir / saved_name).exists():
        saved_flags = read_run_file(cli_args.run_dir / saved_name)["args"]
        flags = {name: saved_flags.get(name, value) for name, value in dump_flags(Args()).items()}
    if cli_args.eval_only:  # evaluate, and write nothing unless asked to
        flags |= {"capture_video": False, "eval_episodes": flags.get("eval_episodes") or 10}
    args = tyro.cli(Args, args=argv, default=Args(**flags), registry=registry)
    if args.eval_only and args.env_id.lower() == flags.get("env_id", "").lower():
        args = replace(args, env_kwargs=flags.get("env_kwargs", {}) | args.env_kwargs)

    # A saved file must not name a module or a path for the environment to import or run.
    if args.env_id != cli_args.env_id and ":" in args.env_id:
        raise UsageError(f"the run imports a module; if you trust it, add --env-id {args.env_id}")
    saved_options = {k: v for k, v in args.env_kwargs.items() if k not in cli_args.env_kwargs}
    strings = re.findall(r'"((?:[^"\\]|\\.)*)"', json.dumps(saved_options))
    if re.search(r"[^\w -]", "".join(strings)):
        flag = f"--env-kwargs {shlex.quote(json.dumps(args.env_kwargs))}"
        raise UsageError(f"the run's options may name code; if you trust them, add {flag}")
    return replace(args, env_id=resolve_env_id(args.env_id))


@preserve_rng_states(torch.device("cpu"))
def load_agent(source: Args | str | os.PathLike, *argv: str) -> Agent:
    """Load a trained agent from a run directory, with optional flags, or from `Args.run_dir`."""
    argv = (f"--run-dir={source}", "--eval-only", *argv)
    args = source if isinstance(source, Args) else parse_args(argv)
    if not args.run_dir:
        raise UsageError("expected the --run-dir of a trained agent")
    path = args.run_dir / "agent.pt"
    saved = read_run_file(path)
    check_saved_flags(args, saved, vars(args).keys() - WEIGHT_FLAGS)
    if args.eval_only:
        check_saved_flags(args, saved, MUTABLE_FLAGS | {"seed", "env_id", "env_kwargs"})
    args = validate_env_flags(replace(args, eval_only=True, capture_video=False))
    with closing(open_eval_envs(args)) as envs:
        agent = make_agent(args, envs)
    load_state(agent, saved["agent"], path)
    return agent.eval()


def evaluate_run(args: Args) -> None:
    agent, run_dir = load_agent(args), Path(args.run_dir or "")
    saved = read_run_file(run_dir / "agent.pt")
    agent.load_state_dict(saved["agent"])  # a training process may have saved again since
    print_status(f"{format_run_description(args)}, the agent of step {saved['step']:,}")
    scores, _, frames = evaluate_agent(agent, args)
    save_video(frames, run_dir / f"videos/step-{saved['step']}.gif")
    print_report(run_dir, saved["step"], saved["seconds"], scores)


def main(argv: Sequence[str] | None = None) -> int:
    """Train, resume or evaluate, and return the exit status."""
    try:
        args = parse_args(argv)
        if args.eval_only:
            evaluate_run(args)
        else:
            train(args)
    except SystemExit as stop:  # a signal, --help or an invalid flag
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except (UsageError, ValidationError) as error:
        print_status(f"error: {error}")
        return 2
    except (Exception, KeyboardInterrupt) as error:
        print_status(traceback.format_exc())
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


if __name__ == "__main__" and "__file__" in globals():  # a notebook cell has no __file__
    sys.exit(main())
