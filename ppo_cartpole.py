# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "filelock>=3.32.7",
#     "gymnasium[classic-control]>=1.4",
#     "numpy>=2.5.5",
#     "pillow>=13.1",
#     "psutil>=7.2.2",
#     "tensorboard>=2.22",
#     "torch>=2.16",
#     "tqdm>=4.70.2",
#     "tyro>=1.0.17",
# ]
# ///
"""Proximal policy optimization (PPO) for discrete actions. https://arxiv.org/abs/1707.06347

Collect a rollout from N environments, estimate each action's advantage, then run a few epochs of
minibatch updates whose clipped objective keeps the policy close to the one that collected it.

    python ppo_cartpole.py --env-id CartPole-v1 --run-dir runs/cartpole   # train
    python ppo_cartpole.py --run-dir runs/cartpole                        # resume
    python ppo_cartpole.py --run-dir runs/cartpole --eval-only --capture-video

Differences from Schulman et al. 2017:

- Shorter rollouts in more environments, larger minibatches, a larger learning rate, and a smaller
  lambda, which all suit short runs.
- The learning rate and a large entropy bonus are annealed. Hidden layers use LayerNorm and ReLU.
- Observations and value targets are normalized by their running mean and variance.
- Advantages are normalized, and the gradient norm is clipped.
- A truncated episode bootstraps from the value of its last state.

Shapes: T rollout steps, N environments, B batch size, K action dimensions (1 for Discrete),
A choices summed over those dimensions. Start at `Trainer`.
"""

import copy
import ctypes
import functools
import math
import multiprocessing
import os
import platform
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeGuard

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn


# shared: flag types
class UsageError(Exception):
    """An invalid flag, environment or input file (exit status 2)."""


class Range(NamedTuple):
    """Inclusive bounds of a numeric flag."""

    low: float
    high: float


PositiveInt = Annotated[int, Range(1, 1e12)]
NonNegativeInt = Annotated[int, Range(0, 1e12)]
OptionalCount = Annotated[int | None, Range(1, 1e12)]
NonNegativeFloat = Annotated[float, Range(0, 1e9)]
PositiveFloat = Annotated[float, Range(1e-10, 1e9)]
Fraction = Annotated[float, Range(0, 1)]
PositiveFraction = Annotated[float, Range(1e-10, 1)]
Seed = Annotated[int, Range(0, 2**32 - 1)]
EnvCount = Annotated[int, Range(1, 4096)]
ThreadCount = Annotated[int | Literal["auto"], Range(1, 1024)]
# end shared


@dataclass(frozen=True)
class Args:
    """Train PPO with discrete actions. One step is one action in one environment."""

    env_id: str = "CartPole-v1"  # Gymnasium id; module:EnvId imports the module first.
    seed: Seed = 1  # Seed for weight initialization, environments and sampling.
    total_timesteps: PositiveInt = 40_000  # Length of the run and of the annealing schedules.
    num_envs: EnvCount = 16  # Number of parallel environments.
    num_steps: PositiveInt = 64  # Rollout length per environment.
    num_minibatches: PositiveInt = 4  # Minibatches per epoch.
    update_epochs: PositiveInt = 6  # Epochs per rollout.
    learning_rate: PositiveFraction = 1.5e-3  # Adam learning rate.
    gamma: Fraction = 0.99  # Discount factor.
    gae_lambda: Fraction = 0.9  # GAE lambda: 0 is the one-step TD error, 1 is Monte Carlo.
    clip_coef: PositiveFloat = 0.2  # Clip range (epsilon) of the probability ratio.
    ent_coef: NonNegativeFloat = 0.1  # Entropy bonus coefficient.
    vf_coef: NonNegativeFloat = 0.5  # Coefficient of the value loss, which is 0.5 * MSE.
    max_grad_norm: PositiveFloat = 0.5  # Maximum L2 norm for gradient clipping.
    target_kl: Annotated[float | None, Range(0, 100)] = None  # End an update above this approx_kl.
    anneal_lr: bool = True  # Anneal --learning-rate linearly to 0.
    anneal_clip: bool = False  # Anneal --clip-coef linearly to 0.
    anneal_ent: bool = True  # Anneal --ent-coef linearly to 0.
    norm_adv: bool = True  # Normalize advantages per minibatch.
    clip_vloss: bool = False  # Clip the value update to --clip-coef.
    hidden_size: PositiveInt = 64  # Units in each of the two hidden layers.
    network: Literal["auto", "mlp"] = "auto"  # auto adds a CNN for uint8 images; mlp flattens them.

    # shared: Gymnasium flags
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON object for the environment.
    vectorization_mode: Literal["sync", "async"] = "sync"  # async uses a process per environment.
    train_max_steps: OptionalCount = None  # Truncate training episodes at this length.
    eval_every: PositiveInt = 250_000  # Evaluation interval in steps. A final one always runs.
    eval_policy: Literal["greedy", "sample"] = "greedy"  # Action selection in evaluation.
    eval_max_steps: PositiveInt = 10_000  # Evaluation time limit, if none is registered.
    device: str = "auto"  # cpu, cuda or cuda:N; auto is cpu, which is faster for small networks.
    num_threads: ThreadCount = "auto"  # Torch threads; auto is 1, the fastest for small MLPs.

    # shared: run flags
    run_dir: Path | None = None  # Output directory (default: new, in runs/). Resumed if it exists.
    init_from: Path | None = None  # Run directory whose agent a new run starts from.
    stop_at: OptionalCount = None  # Save, evaluate and exit after the iteration that passes it.
    eval_only: bool = False  # Evaluate the agent in --run-dir without training.
    eval_episodes: Annotated[int, Range(0, 1e6)] = 10  # Episodes per evaluation; 0 disables it.
    capture_video: bool = False  # Record each evaluation's first episode to videos/step-N.gif.
    log_every: PositiveInt = 1000  # TensorBoard logging interval in steps.
    save_every: NonNegativeFloat = 60  # Minimum checkpoint interval in seconds.
    # end shared

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


# Environment


def action_decoder(space: gym.Space, args: Args) -> tuple[list[int], Callable[[np.ndarray], Any]]:
    """Return each dimension's size, and a function from indices [N, K] to environment actions."""
    if isinstance(space, Discrete):
        return [int(space.n)], lambda action: (action.ravel() + space.start).tolist()
    if not isinstance(space, MultiDiscrete):
        raise UsageError(
            f"--env-id {args.env_id} has the action space {space}: {suggest_script(space)}"
        )

    def decode(action: np.ndarray) -> np.ndarray:
        return (action.reshape(-1, *space.shape) + space.start).astype(space.dtype)

    return space.nvec.ravel().tolist(), decode


# shared: episode statistics
class Episode(NamedTuple):
    step: int  # total environment steps when it ended
    episode_return: float
    length: int
    truncated: bool  # it ended at a time limit
    is_success: float | None  # info["is_success"], if the environment provides it


class EpisodeStatistics:
    """Accumulates the return and length of the current episode in each of N environments."""

    def __init__(self, num_envs: int, step: int) -> None:
        self.step = step
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self.episodes: list[Episode] = []

    def record_step(self, reward: np.ndarray) -> None:
        self.step += len(reward)
        self.returns += reward
        self.lengths += 1

    def end_episode(self, index: int, truncated: bool, is_success: float | None = None) -> None:
        totals = float(self.returns[index]), int(self.lengths[index])
        self.episodes.append(Episode(self.step, *totals, bool(truncated), is_success))
        self.returns[index] = self.lengths[index] = 0

    def pop_episodes(self) -> list[Episode]:
        episodes, self.episodes = self.episodes, []
        return episodes


def sample_env_seed() -> int:
    """Environment i uses seed + i, so passing --seed directly would correlate seeds 1 and 2."""
    return int(torch.randint(2**30, ()))


# shared: Gymnasium environments
def is_bounded_box(space: gym.Space) -> TypeGuard[Box]:
    return isinstance(space, Box) and space.is_bounded() and space.dtype.kind == "f"


def is_image(space: gym.Space) -> bool:
    """Whether `space` has 8-bit pixels, a height and a width. Other axes are channels or frames."""
    has_pixels = isinstance(space, Box) and space.dtype == np.uint8 and bool(space.high.max() > 127)
    return has_pixels and sum(size >= 32 for size in space.shape or ()) == 2


def suggest_script(action_space: gym.Space) -> str:
    if isinstance(action_space, Discrete | MultiDiscrete):
        return "use ppo_cartpole.py"
    if is_bounded_box(action_space):
        return "use ppo_pendulum.py"
    return "no script supports its actions; wrap them as Discrete, MultiDiscrete or a bounded Box"


def seed_global_rngs(seed: int) -> None:
    """Seed the generators of environments that do not use their own `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


class EnvAdapter(gym.Wrapper):
    """Converts observations to float64 vectors, or copies them as uint8 images."""

    def __init__(self, env: gym.Env, keep_images: bool) -> None:
        super().__init__(env)
        space = self.source_space = env.observation_space
        self.has_warned, self.is_flat_box = False, isinstance(space, Box) and len(space.shape) == 1
        if not (keep_images and is_image(space)):
            size = 0
            with suppress(NotImplementedError, ValueError):  # a custom or variable-length space
                size = gym.spaces.flatdim(space)
            if not 0 < size <= 20_000:
                env.close()
                advice = "no script supports it; wrap it as a uint8 image or at most 20,000 numbers"
                if is_image(space) and (advice := suggest_script(env.action_space)).endswith(".py"):
                    advice += " with --network auto"
                raise UsageError(f"unsupported observation space {space}: {advice}")
            self.observation_space = Box(-np.inf, np.inf, (size,), np.float64)
        self.shape, self.dtype = self.observation_space.shape, self.observation_space.dtype

    def convert_obs_and_info(
        self, obs: Any, info: dict[str, Any]
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Keep only the `info` keys that are used: a vector environment merges them slowly."""
        if not isinstance(self.source_space, Box):
            if not self.has_warned and obs not in self.source_space:  # flatten() would alias it
                self.has_warned = True
                gym.logger.warn(f"the observation {obs!r} is not within {self.source_space}")
            obs = gym.spaces.flatten(self.source_space, obs)
        used_info: dict[str, Any] = {}
        if info.get("is_success") is not None:
            used_info["is_success"] = float(np.asarray(info["is_success"]).item())
        if info.get("action_mask") is not None and not isinstance(self.action_space, Box):
            used_info["action_mask"] = np.concatenate(info["action_mask"], axis=None) != 0
        return np.array(obs, self.dtype).reshape(self.shape), used_info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            seed_global_rngs(seed)
            self.unwrapped.np_random = np.random.default_rng(seed)  # reset() may ignore `seed`
            self.unwrapped.action_space.seed(seed + 2**30)
            self.unwrapped.observation_space.seed(seed + 2**31)
        return self.convert_obs_and_info(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.is_flat_box and not info and type(obs) is np.ndarray and obs.shape == self.shape:
            obs = obs.copy()  # the common case; the vector environment casts it
        else:
            obs, info = self.convert_obs_and_info(obs, info)
        reward = reward if isinstance(reward, float) else np.asarray(reward).item()
        return obs, reward, bool(terminated), bool(truncated), info

    def close(self) -> None:
        try:
            self.env.close()
        except Exception as error:  # it must not hide an earlier error from the same simulator
            gym.logger.warn(f"the environment's close() raised {error!r}")


class WorkerEnv(gym.Wrapper):
    """An environment in a worker process, which exits with the training process."""

    def __init__(self, make_env: Callable[[], gym.Env]) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the training process handles Ctrl-C
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that Gymnasium calls close()
        multiprocessing.current_process().daemon = False  # allows simulator subprocesses
        threading.Thread(target=self.exit_after_parent, daemon=True).start()
        torch.set_num_threads(1)
        super().__init__(make_env())
        torch.manual_seed(random.getrandbits(32))  # make_env has seeded `random`

    def exit_after_parent(self) -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        time.sleep(2)  # an idle worker closes its environment meanwhile
        os._exit(1)

    def step(self, action: Any) -> Any:
        try:
            return self.env.step(action)
        except Exception:  # one that cannot be pickled would deadlock the vector environment
            raise RuntimeError(traceback.format_exc()) from None


@contextmanager
def translate_worker_errors() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise ChildProcessError(f"a worker or simulator process exited ({error!r})") from error


class StepResult(NamedTuple):
    next_obs: Tensor  # [N, ...] before autoreset
    reward: Tensor  # [N]
    terminated: Tensor  # [N] no reward follows
    truncated: Tensor  # [N] time limit reached


class Envs:
    """N copies of an environment with same-step autoreset. `obs` [N, ...] is what to act on."""

    def __init__(self, args: Args, num_envs: int, evaluation: bool = False, **options: Any) -> None:
        # Unlike gym.spec, this resolves module:EnvId. Workers get the spec, not the registry.
        spec, parent_pid = gym.envs.registration._find_spec(args.env_id), os.getpid()
        time_limit = args.train_max_steps
        if evaluation:
            env_limit = args.env_kwargs.get("max_episode_steps") or spec.max_episode_steps or -1
            time_limit = None if env_limit > 0 else args.eval_max_steps

        def make_env(index: int) -> gym.Env:
            seed_global_rngs(4096 * args.seed + index)  # for the constructor; index < 4096
            env = EnvAdapter(gym.make(spec, **args.env_kwargs | options), args.network != "mlp")
            return gym.wrappers.TimeLimit(env, time_limit) if time_limit else env

        def make_local_or_worker_env(index: int) -> gym.Env:
            is_worker = os.getpid() != parent_pid
            return WorkerEnv(lambda: make_env(index)) if is_worker else make_env(index)

        is_async = args.vectorization_mode == "async" and not evaluation
        make_vector_env = gym.vector.AsyncVectorEnv if is_async else gym.vector.SyncVectorEnv
        env_fns = [functools.partial(make_local_or_worker_env, i) for i in range(num_envs)]
        with translate_worker_errors():
            self.vector_env: Any = make_vector_env(env_fns, copy=False, autoreset_mode="SameStep")
        self.env_id = args.env_id
        self.obs_shape: Any = self.vector_env.single_observation_space.shape
        try:  # action_decoder documents what action_size means for this script's policy
            self.action_size, self.decode_action = action_decoder(
                self.vector_env.single_action_space, args
            )
        except UsageError:
            self.close()
            raise

    def check_finite(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            env_index, *index = position = np.argwhere(~np.isfinite(values))[0].tolist()
            subject = f"env_id={self.env_id}: {name}{index or ''} of environment {env_index}"
            raise FloatingPointError(f"{subject} is {values[*position]}")
        return values

    def reset(self, seed: int, step: int = 0) -> None:
        with translate_worker_errors():
            obs, self.info = self.vector_env.reset(seed=seed)
        self.obs = torch.from_numpy(self.check_finite("observation", obs.copy()))
        self.statistics = EpisodeStatistics(len(obs), step)

    def step(self, action: Tensor) -> StepResult:
        with translate_worker_errors():
            results = self.vector_env.step(self.decode_action(action.cpu().numpy()))
        obs, reward, terminated, truncated, self.info = results
        truncated &= ~terminated
        self.statistics.record_step(self.check_finite("reward", reward))
        self.obs = next_obs = torch.from_numpy(self.check_finite("observation", obs.copy()))
        if "final_obs" in self.info:  # those rows of obs already belong to the next episode
            final_obs, final_info = obs.copy(), self.info["final_info"]
            for index in (terminated | truncated).nonzero()[0]:
                final_obs[index] = self.info["final_obs"][index]
                has_success = "is_success" in final_info and final_info["_is_success"][index]
                is_success = float(final_info["is_success"][index]) if has_success else None
                self.statistics.end_episode(index, truncated[index], is_success)
            next_obs = torch.from_numpy(self.check_finite("observation", final_obs))
        arrays = reward.astype(np.float32), terminated, truncated
        return StepResult(next_obs, *map(torch.from_numpy, arrays))

    def close(self) -> None:
        workers = getattr(self.vector_env, "processes", ())
        for worker in workers:  # Gymnasium's close() waits for a worker that is blocked or dead
            worker.terminate()
        for worker in workers:
            worker.join(5)
            worker.kill()
        self.vector_env.closed |= bool(workers)
        self.vector_env.close()


# end shared


def get_action_mask(envs: Envs) -> Tensor:
    """Return which choices [N, A] are valid: info["action_mask"] where it exists, else all."""
    shape = len(envs.obs), sum(envs.action_size)
    if "action_mask" not in envs.info:
        return torch.ones(shape, dtype=torch.bool)
    if (mask := envs.info["action_mask"]).shape != shape:
        raise UsageError(f'info["action_mask"] has {mask.shape[1]} values: expected {shape[1]}')
    return torch.from_numpy(mask | ~envs.info["_action_mask"][:, None])


# Network


# shared: running statistics
class RunningMeanStd(nn.Module):
    """The mean and variance of all samples so far, as buffers that are saved with the agent."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape, dtype=dtype))
        self.var = nn.Buffer(torch.ones(shape, dtype=dtype))
        self.count = nn.Buffer(torch.tensor(0))

    def update_statistics(self, batch: Tensor) -> None:
        """Merge the moments of `batch` [B, ...] (Chan et al. 1979)."""
        weight = self.mean.new_full((), len(batch)) / self.count.add_(len(batch))
        var, mean = torch.var_mean(batch.to(self.mean), 0, correction=0)
        self.var.lerp_(var + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)


class ObsNormalizer(RunningMeanStd):
    """Standardizes in float64, which keeps features with a large offset or a tiny scale."""

    def __init__(self, obs_size: int) -> None:
        super().__init__(obs_size, dtype=torch.float64)

    def forward(self, obs: Tensor) -> Tensor:
        std = (self.var + 1e-60).sqrt()  # positive for a constant feature
        return ((obs.to(std.device) - self.mean) / std).clamp(-10, 10).float()


# shared: init_layer
def init_layer(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights times `gain`, and zero biases."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


# shared: make_mlp
def make_mlp(in_features: int, hidden_size: int, out_features: int, *, gain: float) -> nn.Module:
    return nn.Sequential(
        init_layer(nn.Linear(in_features, hidden_size)),
        nn.LayerNorm(hidden_size, elementwise_affine=False),
        nn.ReLU(),
        init_layer(nn.Linear(hidden_size, hidden_size)),
        nn.LayerNorm(hidden_size, elementwise_affine=False),
        nn.ReLU(),
        init_layer(nn.Linear(hidden_size, out_features), gain),
    )


class ValueNormalizer(RunningMeanStd):
    """Converts between returns and the critic's normalized outputs, without clipping."""

    def forward(self, value: Tensor) -> Tensor:
        return (value - self.mean) / (self.var + 1e-8).sqrt()

    def denormalize(self, normalized: Tensor) -> Tensor:
        return normalized * (self.var + 1e-8).sqrt() + self.mean


# shared: image encoder
class ImageEncoder(nn.Module):
    """Maps uint8 images [B, *obs_shape] to features [B, 256]. Axes under 32 are channels."""

    out_features = 256

    def __init__(self, obs_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.spatial_dims = [dim for dim, size in enumerate(obs_shape, 1) if size >= 32]
        pixels = self.convert_obs(torch.zeros(1, *obs_shape))
        self.layers = nn.Sequential(
            init_layer(nn.Conv2d(pixels.shape[1], 16, 8, 4)),
            nn.ReLU(),
            init_layer(nn.Conv2d(16, 32, 4, 2)),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.layers.append(init_layer(nn.Linear(self.layers(pixels).shape[1], self.out_features)))
        self.layers.append(nn.LayerNorm(self.out_features, elementwise_affine=False))

    def convert_obs(self, obs: Tensor) -> Tensor:
        """Return floats [B, C, H, W] in [-1, 1], in the faster channels-last memory format."""
        pixels = obs.movedim(self.spatial_dims, [1, 2]).unsqueeze(-1).flatten(3).contiguous()
        return pixels.movedim(-1, 1).to(torch.float32, copy=True).div_(127.5).sub_(1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(self.convert_obs(obs.to(next(self.parameters()).device)))


# shared: categorical distribution
def sample_categorical(log_probs: Tensor) -> Tensor:
    """Sample an index [B] from each row of [B, A]. Unlike multinomial, it never synchronizes."""
    return (log_probs.exp() / torch.empty_like(log_probs).exponential_()).argmax(-1)


def gather_action_values(values: Tensor, action: Tensor) -> Tensor:
    """Select from each row of `values` [B, A] the entry of `action` [B]."""
    return values.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def compute_entropy(log_probs: Tensor) -> Tensor:
    """The entropy [B] of each row of [B, A]."""
    return -(log_probs.exp() * log_probs).sum(-1)


# end shared


class Agent(nn.Module):
    """An actor with a categorical distribution for each action dimension, and a critic."""

    def __init__(
        self, obs_shape: tuple[int, ...], action_sizes: list[int], *, hidden_size: int = 64
    ) -> None:
        super().__init__()
        self.obs_scale = ObsNormalizer(obs_shape[0]) if len(obs_shape) == 1 else None
        self.trunk = ImageEncoder(obs_shape) if len(obs_shape) > 1 else None
        self.value_scale = ValueNormalizer()
        feature_size = obs_shape[0] if self.trunk is None else self.trunk.out_features
        self.action_sizes = action_sizes
        # gain=0.01 makes the initial policy nearly uniform.
        self.actor = make_mlp(feature_size, hidden_size, sum(action_sizes), gain=0.01)
        # gain=0 makes the initial values 0, so that only rewards determine value_scale.
        self.critic = make_mlp(feature_size, hidden_size, 1, gain=0)

    def encode(self, obs: Tensor) -> Tensor:
        """Map vectors or images [B, ...] to the features that the actor and the critic take."""
        return self.trunk(obs) if self.obs_scale is None else self.obs_scale(obs)  # type: ignore[misc]

    def get_value(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(-1)

    def get_log_probs(self, features: Tensor, action_mask: Tensor | None) -> list[Tensor]:
        """Return each dimension's log-probabilities. `action_mask` [B, A] marks valid choices."""
        logits = self.actor(features)
        if action_mask is not None:  # not -inf, which would make the entropy 0 * -inf
            logits = torch.where(action_mask.to(logits.device), logits, -1e9)
        return [chunk.log_softmax(-1) for chunk in logits.split(self.action_sizes, -1)]

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> list[Tensor]:
        """Map `obs` [B, ...] to the log-probabilities [B, size] of each of the K dimensions."""
        return self.get_log_probs(self.encode(obs), action_mask)

    def sample_action(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return torch.stack(list(map(sample_categorical, self(obs, action_mask))), -1)

    @torch.no_grad()
    def act(self, obs: Tensor | np.ndarray, action_mask: Any = None) -> Tensor:
        """Return greedy actions [B, K], or [B] if K is 1, on the CPU."""
        action_mask = None if action_mask is None else torch.as_tensor(action_mask).bool()
        log_probs = self(torch.as_tensor(copy.copy(obs)), action_mask)
        return torch.stack([each.argmax(-1) for each in log_probs], -1).squeeze(-1).cpu()


# Equations


# shared: GAE
def compute_gae(
    reward: Tensor,  # [T, N]
    value: Tensor,  # [T, N] V(s)
    next_value: Tensor,  # [T, N] V(s'), with s' taken before autoreset
    terminated: Tensor,  # [T, N]
    truncated: Tensor,  # [T, N]
    *,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalized advantage estimates [T, N] (Schulman et al. 2016, eq. 16).

    `terminated` disables bootstrapping and `truncated` does not. Both end the sum of TD errors.
    """
    td_error = reward + gamma * next_value * ~terminated - value
    decay = gamma * gae_lambda * ~(terminated | truncated)
    advantage = td_error.clone()
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one that is no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


# shared: PPO equations
def ppo_loss(
    log_prob: Tensor,  # [B] log pi(a|s) under the current policy
    old_log_prob: Tensor,  # [B] log pi(a|s) under the rollout policy
    advantage: Tensor,  # [B]
    *,
    clip_coef: Any,  # a float or a scalar tensor
) -> Tensor:
    """The negated clipped surrogate objective (Schulman et al. 2017, eq. 7)."""
    ratio = (log_prob - old_log_prob).exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    return -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()


def critic_loss(
    value: Tensor,  # [B] V(s) under the current critic
    old_value: Tensor,  # [B] V(s) under the rollout critic
    target: Tensor,  # [B]
    *,
    clip_coef: float | Tensor | None,
) -> Tensor:
    """0.5 * the mean squared error, with value clipping unless `clip_coef` is None."""
    squared_error = (value - target).square()
    if clip_coef is not None:
        clipped_value = value.clamp(old_value - clip_coef, old_value + clip_coef)
        squared_error = torch.maximum(squared_error, (clipped_value - target).square())
    return 0.5 * squared_error.mean()


def approx_kl_and_clipfrac(
    log_ratio: Tensor, *, clip_coef: float | Tensor
) -> tuple[Tensor, Tensor]:
    """A non-negative estimate of KL(old, new), and the fraction of ratios that are clipped."""
    ratio_minus_one = log_ratio.expm1()
    return (ratio_minus_one - log_ratio).mean(), (ratio_minus_one.abs() > clip_coef).float().mean()


# end shared


# Buffer


class Rollout(NamedTuple):
    """T steps of N environments."""

    obs: Tensor  # [T, N, ...]
    action_mask: Tensor  # [T, N, A]
    action: Tensor  # [T, N, ...]
    next_obs: Tensor  # [T, N, ...] before autoreset
    reward: Tensor  # [T, N]
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]


class Batch(NamedTuple):
    obs: Tensor  # [B, ...]
    action_mask: Tensor  # [B, A]
    action: Tensor  # [B, K]
    log_prob: Tensor  # [B] under the rollout policy
    value: Tensor  # [B] under the rollout critic, normalized
    advantage: Tensor  # [B]
    value_target: Tensor  # [B] normalized


# Threads, devices and gradient steps


# shared: threads
@contextmanager
def limit_torch_threads(thread_count: int = 1) -> Iterator[None]:
    """Limit intra-op threads. They busy-wait, so one that shares its core stalls the others."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


# shared: malloc
def configure_malloc(options: dict[int, int]) -> None:
    """Make glibc reuse freed memory in all threads: page faults on large temporaries are slow."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (options | {-8: 1}).items():  # -8 is M_ARENA_MAX
            ctypes.CDLL(None).mallopt(option, value)


# shared: Gymnasium device
def select_device(args: Args) -> torch.device:
    return torch.device("cpu" if args.device == "auto" else args.device)


def get_thread_count(args: Args) -> int:
    return 1 if args.num_threads == "auto" else args.num_threads


# shared: learning rate schedule
def scale_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each parameter group's learning rate to `factor` times its initial one."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


# shared: gradient step
def get_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def apply_gradients(optimizer: torch.optim.Optimizer, max_grad_norm: float) -> Tensor:
    """Clip the gradients and step the optimizer. Return their L2 norm before clipping."""
    parameters = get_parameters(optimizer)
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    # Skip a no-op pass over the gradients, except on a GPU, where the comparison would synchronize.
    if not norm.is_cpu or norm > max_grad_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
    optimizer.step()
    return norm


# end shared


# Training


# shared: iteration
class IterationResult(NamedTuple):
    step: int  # total environment steps after this iteration
    metrics: dict[str, Any]  # a float or a scalar tensor for each TensorBoard tag
    episodes: list[Episode]  # those that ended in this iteration


# shared: PPO agent
@limit_torch_threads()
def make_agent(args: Args, envs: Envs) -> Agent:
    agent = Agent(envs.obs_shape, envs.action_size, hidden_size=args.hidden_size)
    return agent.to(select_device(args))


# end shared


def collect_rollout(agent: Agent, envs: Envs, num_steps: int, device: torch.device) -> Rollout:
    steps = []
    with torch.inference_mode():
        for _ in range(num_steps):
            obs, action_mask = envs.obs, get_action_mask(envs)
            action = agent.sample_action(obs, action_mask)
            steps.append((obs, action_mask, action, *envs.step(action)))
    return Rollout(*(torch.stack(tensors).to(device) for tensors in zip(*steps, strict=True)))


def evaluate_actions(agent: Agent, batch: Batch | Rollout) -> tuple[Tensor, Tensor, Tensor]:
    """Return the actions' log-probabilities [B], the mean entropy and the values [B]."""
    features = agent.encode(batch.obs)
    log_probs = agent.get_log_probs(features, batch.action_mask)
    # The dimensions are independent, so their log-probabilities and entropies add.
    log_prob = torch.stack(list(map(gather_action_values, log_probs, batch.action.T))).sum(0)
    entropy = torch.stack(list(map(compute_entropy, log_probs))).sum(0).mean()
    return log_prob, entropy, agent.get_value(features)


# shared: advantages
@torch.no_grad()
def compute_advantages(
    agent: Agent, rollout: Rollout, value: Tensor, args: Args
) -> tuple[Tensor, Tensor]:
    """Return advantages [B] and normalized value targets [B], given the critic's `value` [B].

    The critic predicts (return - mean) / std, so one learning rate suits any reward scale. GAE
    uses the rewards' units. This function also updates the mean and the standard deviation.
    """
    next_value = agent.get_value(agent.encode(rollout.next_obs.flatten(0, 1)))
    values = agent.value_scale.denormalize(torch.stack([value, next_value]))
    value, next_value = values.unflatten(1, rollout.reward.shape)
    transitions = rollout.reward, value, next_value, rollout.terminated, rollout.truncated
    advantage = compute_gae(*transitions, gamma=args.gamma, gae_lambda=args.gae_lambda)
    value_target = (value + advantage).flatten()
    agent.value_scale.update_statistics(value_target)
    return advantage.flatten(), agent.value_scale(value_target)


# end shared


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    steps = Rollout(*(tensor.flatten(0, 1) for tensor in rollout))
    log_prob, _, value = evaluate_actions(agent, steps)
    advantage, value_target = compute_advantages(agent, rollout, value, args)
    return Batch(
        steps.obs, steps.action_mask, steps.action, log_prob, value, advantage, value_target
    )


# shared: PPO loss
class Schedule(NamedTuple):
    """The annealed hyperparameters of one update."""

    lr_factor: float
    clip_coef: float | Tensor
    ent_coef: float | Tensor


def make_schedule(args: Args, step: int) -> Schedule:
    remaining = 1 - step / args.total_timesteps
    return Schedule(
        lr_factor=remaining if args.anneal_lr else 1.0,
        clip_coef=args.clip_coef * (remaining if args.anneal_clip else 1.0),
        ent_coef=args.ent_coef * (remaining if args.anneal_ent else 1.0),
    )


def average_metrics(records: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.hstack([r[tag] for r in records]).detach().mean() for tag in records[0]}


def normalize_advantage(batch: Batch) -> Batch:
    advantage = batch.advantage
    return batch._replace(advantage=(advantage - advantage.mean()) / (advantage.std() + 1e-8))


def compute_loss(
    agent: Agent, batch: Batch, schedule: Schedule, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch (Schulman et al. 2017, eq. 9), and the metrics to log."""
    clip_coef = schedule.clip_coef
    log_prob, entropy, value = evaluate_actions(agent, batch)
    policy_loss = ppo_loss(log_prob, batch.log_prob, batch.advantage, clip_coef=clip_coef)
    value_clip_coef = clip_coef if args.clip_vloss else None
    value_loss = critic_loss(value, batch.value, batch.value_target, clip_coef=value_clip_coef)
    loss = policy_loss + args.vf_coef * value_loss - schedule.ent_coef * entropy

    log_ratio = log_prob.detach() - batch.log_prob
    approx_kl, clipfrac = approx_kl_and_clipfrac(log_ratio, clip_coef=clip_coef)
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": approx_kl,
        "losses/clipfrac": clipfrac,
    }


# shared: Gymnasium PPO trainer
class Trainer:
    """The training state and loop. `components` lists what a checkpoint saves and restores."""

    def __init__(self, args: Args) -> None:
        torch.manual_seed(args.seed)
        self.args, self.device = args, select_device(args)
        self.envs = Envs(args, args.num_envs)
        self.agent = make_agent(args, self.envs)
        if self.agent.trunk is not None:  # batches of images are large
            configure_malloc({-4: 0, -1: -1})  # M_MMAP_MAX, M_TRIM_THRESHOLD: never return memory
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), args.learning_rate, eps=1e-5, fused=True
        )
        self.components = {"agent": self.agent, "optimizer": self.optimizer}

    def run_iterations(self, start_step: int = 0) -> Generator[IterationResult]:
        """Algorithm 1 of the paper: collect a rollout, estimate advantages, and optimize."""
        args, agent, envs = self.args, self.agent, self.envs
        with limit_torch_threads(get_thread_count(args)):
            envs.reset(sample_env_seed(), start_step)
            for step in range(start_step, args.total_timesteps, args.batch_size):
                rollout = collect_rollout(agent, envs, args.num_steps, self.device)
                batch = make_batch(agent, rollout, args)
                metrics = self.update_agent(batch, make_schedule(args, step))
                if agent.obs_scale is not None:  # after the update, so that its first ratio is 1
                    agent.obs_scale.update_statistics(batch.obs)
                episodes = envs.statistics.pop_episodes()
                yield IterationResult(step + args.batch_size, metrics, episodes)

    def take_gradient_step(self, batch: Batch, schedule: Schedule) -> dict[str, Tensor]:
        scale_learning_rates(self.optimizer, schedule.lr_factor)
        batch = normalize_advantage(batch) if self.args.norm_adv else batch
        loss, metrics = compute_loss(self.agent, batch, schedule, self.args)
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = apply_gradients(self.optimizer, self.args.max_grad_norm)
        return metrics | {"losses/grad_norm": grad_norm}

    # shared: PPO epochs
    def update_agent(self, batch: Batch, schedule: Schedule) -> dict[str, Any]:
        """Run the PPO epochs on `batch`, and return the last epoch's mean metrics."""
        args = self.args
        for _ in range(args.update_epochs):
            minibatch_metrics = []
            permutation = torch.randperm(args.batch_size).to(batch.obs.device)
            for indices in permutation.chunk(args.num_minibatches):
                minibatch = Batch(*(tensor.index_select(0, indices) for tensor in batch))
                minibatch_metrics.append(self.take_gradient_step(minibatch, schedule))
            metrics = average_metrics(minibatch_metrics)
            if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                break
        return metrics | {
            "losses/explained_variance": explained_variance(batch.value, batch.value_target),
            "charts/learning_rate": args.learning_rate * schedule.lr_factor,
            "charts/clip_coef": schedule.clip_coef,
            "charts/ent_coef": schedule.ent_coef,
        }

    # end shared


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
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from importlib.metadata import version
from types import NoneType, UnionType
from typing import IO, Self, Union, get_args, get_origin

import filelock
import psutil
import tyro
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT_1_FLAGS = {"network": "mlp"}  # flags that format 1 lacks, where it differs from the default
EVAL_METRICS: dict[str, Callable[[Agent, Args], float]] = {}  # logged with each evaluation


# shared: observation statistics migration
def migrate_components(state: dict[str, Any]) -> None:
    """Format 1 added 1e-8 to the observations' variance when it normalized them."""
    state["agent"]["obs_scale.var"] += 1e-8


# shared: PPO flag checks
def check_flag_combination(args: Args) -> None:
    if args.batch_size % args.num_minibatches or args.batch_size < 2 * args.num_minibatches:
        raise UsageError(
            f"--num-minibatches {args.num_minibatches} must divide --num-envs * --num-steps"
            f" ({args.batch_size}) into minibatches of at least 2 samples"
        )


# shared: on-policy memory
def check_memory(args: Args, envs: Envs) -> None:
    # Estimates, with copies and gradients: bytes per observed value, activation and parameter.
    obs_bytes = (40 if len(envs.obs_shape) == 1 else 20) * math.prod(envs.obs_shape)
    width = args.hidden_size + int(np.sum(envs.action_size))
    required_bytes = (obs_bytes + 50 * width) * args.batch_size + 40 * args.hidden_size * width
    check_available_memory(required_bytes, "--num-envs, --num-steps or --hidden-size")


# end shared


def select_eval_action(agent: Agent, envs: Envs, args: Args) -> Tensor:
    policy = agent.act if args.eval_policy == "greedy" else agent.sample_action
    return policy(envs.obs, get_action_mask(envs))


# shared: Gymnasium run support
RECORDED_PACKAGES = ("torch", "gymnasium", "numpy")


def resolve_env_id(env_id: str) -> str:
    """Return the registered spelling of an id, after importing the module of `module:EnvId`."""
    module, separator, name = env_id.strip().rpartition(":")
    if module:
        if (directory := os.getcwd()) not in sys.path:
            sys.path.append(directory)
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise UsageError(
                f"--env-id {env_id}: {error}; install {module}, or run from its directory"
            ) from error
    env_ids = {known_id.lower(): known_id for known_id in gym.registry}
    return module + separator + (name if name in gym.registry else env_ids.get(name.lower(), name))


def open_eval_envs(args: Args) -> Envs:
    """Create one environment, with a clear error for an invalid id or option."""
    try:
        options = {"render_mode": "rgb_array"} if args.capture_video else {}
        return Envs(args, 1, evaluation=True, **options)
    except (gym.error.Error, ImportError) as error:
        hint = "Atari games need ppo_atari.py, and your own environment is module:EnvId"
        raise UsageError(f"--env-id {args.env_id}: {error}\n{hint}") from error
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        if not (kwargs := args.env_kwargs | options):
            raise
        cause = str(error).partition(" was raised from")[0]
        hint = "check --env-kwargs" if args.env_kwargs else "use --no-capture-video"
        raise UsageError(f"{args.env_id} rejects {kwargs}: {cause}; {hint}") from error


def check_env(args: Args, saved_args: Args | None) -> None:
    """Call each method of the environment once, so that a broken one fails before training."""
    with closing(open_eval_envs(args)) as envs:
        if not args.eval_only:
            check_memory(args, envs)
        expected = "reset() to return (observation, info)"
        try:
            envs.reset(0)
            expected = "step() to return (observation, reward, terminated, truncated, info)"
            envs.step(select_eval_action(make_agent(args, envs), envs, args).detach())
            expected = "an RGB render(); use --no-capture-video, or for MuJoCo set MUJOCO_GL=egl"
            if args.capture_video:
                render_frame(envs)
        except (UsageError, FloatingPointError):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{error!r} at {frame.filename}:{frame.lineno}"
            raise UsageError(f"--env-id {args.env_id}: {cause}; expected {expected}") from error


def format_run_description(args: Args) -> str:
    return f"{args.env_id} on {select_device(args)} in float32"


def render_frame(envs: Envs) -> Image.Image:
    frame = np.atleast_3d(envs.vector_env.render()[0])
    scale = 255 if frame.dtype.kind in "bf" and frame.max() < 2 else 1  # floats are in [0, 1]
    pixels = (scale * frame[..., :3]).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(np.broadcast_to(pixels, (*frame.shape[:2], 3)))
    image.thumbnail((400, 400))
    return image


def run_episodes(
    agent: Agent, args: Args, seeds: list[int]
) -> tuple[list[Episode], list[Image.Image], float]:
    """Run an episode for each seed. Also return the first one's video and frame rate."""
    episodes: list[Episode] = []
    frames: list[Image.Image] = []
    with closing(open_eval_envs(args)) as envs:
        for seed in seeds:
            torch.default_generator.manual_seed(seed)
            envs.reset(seed)
            while not envs.statistics.episodes:
                if args.capture_video and not episodes and len(frames) < 1000:
                    frames.append(render_frame(envs))
                envs.step(select_eval_action(agent, envs, args))
            episodes += envs.statistics.episodes
    if count := sum(e.truncated and e.length == args.eval_max_steps for e in episodes):
        limit = f"--eval-max-steps {args.eval_max_steps}"
        print_status(f"warning: {count} episodes were truncated at {limit}, with partial returns")
    return episodes, frames, envs.vector_env.metadata.get("render_fps") or 30


# shared: run support
SCRIPT_PATH = Path(globals().get("__file__", "notebook"))
SCRIPT_NAME = SCRIPT_PATH.name
FORMAT_VERSION = 2  # of the run directory
CSV_ROW_FORMAT = "{},{:.3f},{:.10g},{}\n"  # of episodes.csv
PROGRESS_BAR_OPTIONS: dict[str, Any] = {"unit": " steps", "unit_scale": True}
MAX_SAVE_DELAY = 1800  # seconds by which a slow save can postpone the next
UNSAVED_FLAGS = {"run_dir", "stop_at", "eval_only", "device", "num_threads", "compile"}
UNSAVED_FLAGS |= {"vectorization_mode"}
MUTABLE_FLAGS = UNSAVED_FLAGS | {"capture_video", "log_every", "save_every", "precision"}
MUTABLE_FLAGS |= {"eval_episodes", "eval_every", "eval_max_steps", "eval_policy"}
PROVENANCE_KEYS = ("script_sha256", "total_timesteps_history")  # each lists its values so far
ENV_FLAGS = ("env_id", "env_kwargs")  # --eval-only may change these, and --seed


def train(args: Args) -> Agent:
    """Train in a run directory, and return the agent. On a signal, save and raise SystemExit."""
    if (args := validate_args(args)).eval_only:
        raise UsageError("train() does not take eval_only=True; use main() or load_agent()")
    trainer = Trainer(args)
    with closing(trainer.envs), Run(args, **trainer.components) as run:
        for _result in run.record_iterations(trainer.run_iterations(run.step)):
            pass  # `run` has logged this iteration. Custom code, including `break`, goes here.
    return trainer.agent


class Run:
    """A run directory. It restores `components`, then logs, evaluates and saves as they train.

    A component is anything with `state_dict` and `load_state_dict`. One must be named `agent`.
    """

    def __init__(self, args: Args, **components: Any) -> None:
        env_name, suffix = re.sub(r"[^\w-]+", "-", args.env_id), secrets.token_hex(2)
        name = f"{SCRIPT_PATH.stem}-{env_name}-{time.strftime('%Y%m%d-%H%M%S')}-{suffix}"
        self.args, self.components = args, components
        self.run_dir = args.run_dir or Path("runs", name)
        self.step, self.seconds, self.signal_number = 0, 0.0, 0
        self.episodes: list[tuple[int, float, float, int]] = []  # the rows of episodes.csv
        self.evaluations: dict[int, list[tuple[float, int, int]]] = {}  # of evaluations.csv
        self.provenance: dict[str, list] = {name: [] for name in PROVENANCE_KEYS}
        self.unlogged_metrics: dict[str, float] = {}
        self.unlogged_episodes: list[Episode] = []
        self.is_between_iterations, self.is_evaluating = True, False

    def __enter__(self) -> Self:
        """Lock the directory, restore its checkpoint, and take over the signals."""
        self.get_state()  # fail before training if a component cannot be saved
        if self.args.init_from and not any(self.run_dir.glob("*.pt")):
            self.load_initial_weights(self.args.init_from)
        with ExitStack() as self.resources:
            lock_path = self.run_dir / ".lock"
            try:
                self.run_dir.mkdir(parents=True, exist_ok=True)
                self.resources.enter_context(filelock.FileLock(lock_path, timeout=0))
            except OSError as error:
                is_locked = isinstance(error, filelock.Timeout)
                cause = f"another process holds {lock_path}" if is_locked else error.strerror
                raise UsageError(f"--run-dir {self.run_dir}: {cause}") from error
            self.run_dir_stat = self.run_dir.stat()
            if any(self.run_dir.glob("*.pt")):
                self.load_checkpoint()
            self.initial_step = self.saved_step = self.step
            self.evaluated_step = max(self.evaluations, default=0)
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)  # a closed terminal, unless under nohup
            for number in numbers:
                previous_handler = signal.signal(number, self.handle_signal)
                self.resources.callback(signal.signal, number, previous_handler)
            self.open_logs()
            self.resources = self.resources.pop_all()
        return self

    def record_iterations(self, results: Generator[IterationResult]) -> Iterator[IterationResult]:
        """Log, evaluate and save between `results`, until the final step or a signal."""
        args, final_step = self.args, get_final_step(self.args)
        with closing(results):
            self.evaluate_if_due()  # a signal may have canceled it
            while self.step < final_step and not self.signal_number:
                self.is_between_iterations, previous_step = False, self.step
                if result := next(results, None):
                    self.record_result(result)
                self.is_between_iterations = True
                if not result:
                    return
                if self.step // args.log_every > previous_step // args.log_every:
                    self.log_metrics()
                self.evaluate_if_due()
                if time.monotonic() > self.next_save_time:
                    self.save_checkpoint()
                yield result

    def __exit__(self, _type: object, error: BaseException | None, trace: Any) -> None:
        """Save, unless `error` interrupted an update. Then evaluate and report, or exit."""
        if error and isinstance(error.__cause__, StopIteration):  # a generator has wrapped it
            trace = error.__cause__.__traceback__
        with self.resources:
            if not (self.is_between_iterations or is_env_on_stack(traceback.walk_tb(trace))):
                return
            self.log_metrics()
            if self.step != self.saved_step:
                self.save_checkpoint()
            scores = {} if error else self.evaluate()
            if scores or (self.step == self.initial_step > 0 and not error):
                self.save_checkpoint()  # again, with the evaluation
        if (error or self.signal_number) and self.step:
            print_status(f"saved at step {self.step:,}; pass --run-dir {self.run_dir} to resume")
        if self.signal_number:
            raise SystemExit(128 + self.signal_number) from None
        if not error:
            print_report(self.run_dir, self.step, self.seconds, scores)

    def handle_signal(self, number: int, frame: Any) -> None:
        """Stop after this iteration. Interrupt an evaluation, or on a second Ctrl-C a step."""
        is_repeated = bool(self.signal_number) and number == signal.SIGINT
        self.signal_number = self.signal_number or number
        if self.is_evaluating or (is_repeated and is_env_on_stack(traceback.walk_stack(frame))):
            self.is_evaluating = False
            raise KeyboardInterrupt

    def resolve_path(self, name: str) -> Path:
        """Return the path of `name`. If the directory was renamed, find it by its open files."""

        def is_run_dir(path: Path) -> bool:
            return path.exists() and os.path.samestat(path.stat(), self.run_dir_stat)

        if not is_run_dir(self.run_dir):
            directories = [Path(file.path).parent for file in psutil.Process().open_files()]
            if not (matches := list(filter(is_run_dir, directories))):
                raise OSError(f"the run directory {self.run_dir} was deleted")
            self.run_dir = matches[0]
            self.writer = self.resources.enter_context(SummaryWriter(self.run_dir))
        return self.run_dir / name

    def open_logs(self) -> None:
        """Rewrite the logs from the checkpoint, which drops the entries that followed it."""
        args, enter, final_step = self.args, self.resources.enter_context, get_final_step(self.args)
        if self.step < final_step:
            source = SCRIPT_PATH.read_bytes() if SCRIPT_PATH.is_file() else b""
            current: Any = [hashlib.sha256(source).hexdigest()], [args.total_timesteps]
            for name, values in zip(PROVENANCE_KEYS, current, strict=True):
                self.provenance[name] = list(dict.fromkeys(self.provenance[name] + values))
        self.write_config()
        self.write_evaluations()
        with write_atomically(self.resolve_path, "episodes.csv", "w") as file:
            file.write("step,seconds,return,length\n")
            file.writelines(CSV_ROW_FORMAT.format(*row) for row in self.episodes)
        self.csv_file = enter(self.resolve_path("episodes.csv").open("a"))
        self.writer = enter(SummaryWriter(self.run_dir.resolve(), purge_step=self.step + 1))
        self.writer.flush()
        self.progress_bar = enter(
            tqdm(initial=self.step, total=final_step, delay=1, disable=None, **PROGRESS_BAR_OPTIONS)
        )
        now = self.resume_time = time.monotonic()
        self.start_time = now - self.seconds
        self.next_save_time, self.next_print_time = now + args.save_every, now + 10
        step_range = f"steps {self.step:,} to {final_step:,}"
        print_status(f"{format_run_description(args)}, {step_range}, in {self.run_dir}")

    def record_result(self, result: IterationResult) -> None:
        for tag, metric in result.metrics.items():
            value = self.unlogged_metrics[tag] = float(metric)
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {value} at step {self.step:,}")
        self.step, self.seconds = result.step, time.monotonic() - self.start_time
        self.unlogged_episodes += result.episodes
        for step, episode_return, length, *_ in result.episodes:
            self.episodes.append((step, self.seconds, episode_return, length))
            self.csv_file.write(CSV_ROW_FORMAT.format(*self.episodes[-1]))

    def log_metrics(self) -> None:
        """Write each metric's latest value and the new episodes' means, and show the progress."""
        scalars, episodes = self.unlogged_metrics, self.unlogged_episodes
        self.unlogged_metrics, self.unlogged_episodes = {}, []
        self.csv_file.flush()
        if episodes:
            means = summarize_episodes(episodes)
            names = means.keys() - {"return_std", "truncated"}
            scalars |= {f"charts/episodic_{name}": means[name] for name in names}
        if scalars:
            self.write_scalars(scalars | {"charts/SPS": self.step / self.seconds})
        postfix = f"return {np.mean(self.episodes[-100:], axis=0)[2]:.1f}" if self.episodes else ""
        self.progress_bar.set_postfix_str(postfix, refresh=False)
        self.progress_bar.update(self.step - self.progress_bar.n)
        if self.progress_bar.disable and (now := time.monotonic()) > self.next_print_time:
            options: Any = PROGRESS_BAR_OPTIONS | {"initial": self.initial_step, "postfix": postfix}
            progress = self.step, get_final_step(self.args), now - self.resume_time
            print_status(tqdm.format_meter(*progress, ncols=0, **options))  # without a terminal
            self.next_print_time = now + 10

    def write_scalars(self, scalars: dict[str, float]) -> None:
        self.resolve_path("")  # the writer appends by path
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()

    def evaluate_if_due(self) -> None:
        is_due = self.step // self.args.eval_every > self.evaluated_step // self.args.eval_every
        if is_due and self.step < get_final_step(self.args):
            self.evaluate()

    def evaluate(self) -> dict[str, float]:
        """Evaluate and record the scores. A signal cancels the evaluation."""
        start_time, episodes, scores = time.monotonic(), list[Episode](), dict[str, float]()
        try:
            self.is_evaluating = True
            if not self.signal_number:
                agent, self.evaluated_step = self.components["agent"], self.step
                episodes, scores = evaluate_agent(agent, self.args, self.step, self.resolve_path)
        except KeyboardInterrupt:
            self.signal_number = self.signal_number or signal.SIGINT
        finally:
            self.is_evaluating = False
        if episodes:
            self.write_scalars({f"eval/{name}": score for name, score in scores.items()})
            rows = [(e.episode_return, e.length, int(e.truncated)) for e in episodes]
            self.evaluations[self.step] = rows
            self.write_evaluations()
        self.start_time += time.monotonic() - start_time  # `seconds` excludes evaluation
        return scores

    def write_evaluations(self) -> None:
        with write_atomically(self.resolve_path, "evaluations.csv", "w") as file:
            file.write("step,return,length,truncated\n")
            for step, rows in sorted(self.evaluations.items()):
                file.writelines("{},{:.10g},{},{}\n".format(step, *row) for row in rows)

    def make_header(self) -> dict[str, Any]:
        flags = {name: v for name, v in vars(self.args).items() if name not in UNSAVED_FLAGS}
        header = {"script": SCRIPT_NAME, "format": FORMAT_VERSION, "step": self.step}
        return header | {"args": make_serializable(flags, "Args")} | self.provenance

    def write_config(self) -> None:
        versions = {name: version(name) for name in RECORDED_PACKAGES}
        with write_atomically(self.resolve_path, "config.json", "w") as file:
            json.dump(self.make_header() | {"versions": versions}, file, indent=2)

    def get_state(self) -> dict[str, Any]:
        return {
            name: make_serializable(c.state_dict(), name) for name, c in self.components.items()
        }

    def save_checkpoint(self) -> None:
        start_time, state, device = time.monotonic(), self.get_state(), select_device(self.args)
        if not all(tensor.isfinite().all() for tensor in state["agent"].values()):
            raise FloatingPointError(f"a weight is not finite at step {self.step:,}")
        contents = {"state": state, "episodes": self.episodes, "random": torch.get_rng_state()}
        if device.type == "cuda":
            contents["cuda_random"] = torch.cuda.get_rng_state(device)
        header = self.make_header() | {"seconds": self.seconds, "evaluations": self.evaluations}
        for name, body in ("checkpoint.pt", contents), ("agent.pt", {"agent": state["agent"]}):
            with write_atomically(self.resolve_path, name, "wb") as file:
                torch.save(header | body, file)
        self.write_config()
        self.saved_step, now = self.step, time.monotonic()
        delay = min(100 * (now - start_time), MAX_SAVE_DELAY)  # saving takes 1% of the time
        self.next_save_time = now + max(self.args.save_every, delay)

    def load_checkpoint(self) -> None:
        with read_run_file(self.run_dir / "checkpoint.pt") as saved:
            if saved["format"] == 1:  # its groups lack the initial learning rate
                groups = self.components["optimizer"].state_dict()["param_groups"]
                saved["state"]["optimizer"]["param_groups"] = groups
            for name, component in self.components.items():
                component.load_state_dict(saved["state"][name])
            self.step, self.seconds = saved["step"], saved["seconds"]
            self.episodes, self.evaluations = saved["episodes"], saved["evaluations"]
            self.provenance = {name: saved[name] for name in PROVENANCE_KEYS}
            torch.set_rng_state(saved["random"])
            if "cuda_random" in saved and (device := select_device(self.args)).type == "cuda":
                torch.cuda.set_rng_state(saved["cuda_random"], device)
            if saved["args"]["total_timesteps"] != self.args.total_timesteps:
                print_status(f"the schedules now stretch to {self.args.total_timesteps:,} steps")

    def load_initial_weights(self, source_dir: Path) -> None:
        """Load the agent, and any other trainable network if there is a checkpoint."""
        with read_run_file(source_dir / "agent.pt", allow_other_scripts=True) as saved:
            load_weights(self.components["agent"], saved["agent"], source_dir)
        for name, module in self.components.items():
            is_network = name != "agent" and isinstance(module, nn.Module)
            is_trainable = is_network and any(p.requires_grad for p in module.parameters())
            if is_trainable and (source_dir / "checkpoint.pt").exists():
                with read_run_file(source_dir / "checkpoint.pt", allow_other_scripts=True) as saved:
                    load_weights(module, saved["state"].get(name, module.state_dict()), source_dir)


def is_env_on_stack(stack: Iterator[tuple[Any, int]]) -> bool:
    return any(isinstance(frame.f_locals.get("self"), Envs) for frame, _ in stack)


def get_final_step(args: Args) -> int:
    return min(args.total_timesteps, args.stop_at or args.total_timesteps)


@contextmanager
def preserve_rng_states(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def evaluate_agent(
    agent: Agent, args: Args, step: int, resolve_path: Callable[[str], Path] = Path
) -> tuple[list[Episode], dict[str, float]]:
    """Run --eval-episodes episodes, from seeds that depend only on --seed."""
    if not (args.eval_episodes or args.capture_video):
        return [], {}
    print_status(f"evaluating {args.eval_episodes} episodes at step {step:,}")
    with preserve_rng_states(select_device(args)), torch.no_grad(), limit_torch_threads():
        torch.manual_seed(int(np.random.SeedSequence(args.seed).generate_state(1)[0]))
        seeds = torch.randint(2**30, (max(args.eval_episodes, 1),)).tolist()
        episodes, frames, fps = run_episodes(agent, args, seeds)
        scores = summarize_episodes(episodes) | {n: f(agent, args) for n, f in EVAL_METRICS.items()}
    if frames:
        resolve_path("videos").mkdir(exist_ok=True)
        with write_atomically(
            lambda n: resolve_path("videos") / n, f"step-{step}.gif", "wb"
        ) as file:
            write_gif(file, frames, fps)
    if not args.eval_episodes:
        return [], {}
    print_status(f"return {scores['return']:.5g}, standard deviation {scores['return_std']:.3g}")
    return episodes, scores


def summarize_episodes(episodes: list[Episode]) -> dict[str, float]:
    _, returns, lengths, truncated, is_success = zip(*episodes, strict=True)
    samples = {"return": returns, "length": lengths, "truncated": truncated}
    samples["success_rate"] = tuple(value for value in is_success if value is not None)
    means = {name: float(np.mean(values)) for name, values in samples.items() if values}
    return means | {"return_std": float(np.std(returns))}


def write_gif(file: IO[bytes], frames: list[Image.Image], fps: float) -> None:
    resized = (frame.resize(frames[0].size) for frame in frames)
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in resized)
    duration = 10 * max(round(100 / fps), 2)  # GIF stores units of 10 ms, and viewers need 2
    first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)


def print_status(message: str) -> None:
    with suppress(OSError):  # a closed stderr must not prevent the final checkpoint
        tqdm.write(message, file=sys.stderr)


def print_report(run_dir: Path, step: int, seconds: float, scores: dict[str, float]) -> None:
    report = {"run_dir": str(run_dir), "step": step, "seconds": seconds}
    report |= {"steps_per_second": step / seconds if step else None, "eval_return": None}
    print(json.dumps(report | {f"eval_{name}": v for name, v in scores.items()}), flush=True)


def make_serializable(state: Any, name: str) -> Any:
    """Return `state` in the types that `torch.load(weights_only=True)` reads without a GPU."""
    match state:
        case dict():
            items = ((make_serializable(key, name), value) for key, value in state.items())
            return {key: make_serializable(value, f"{name}[{key!r}]") for key, value in items}
        case list() | tuple() if type(state) in (list, tuple):
            return type(state)(make_serializable(value, name) for value in state)
        case Tensor():
            return state.cpu()
        case np.generic():
            return state.item()
        case Path():
            return str(state)
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state
    expected = "tensors, numbers, strings, lists or dicts"
    raise UsageError(f"cannot save {name}, of type {type(state).__name__}: expected {expected}")


@contextmanager
def write_atomically(
    resolve_path: Callable[[str], Path], name: str, mode: str
) -> Iterator[IO[Any]]:
    """Write a temporary file that replaces `name` once it is complete and on the disk."""
    try:
        with resolve_path(f".{name}.tmp").open(mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        resolve_path(f".{name}.tmp").replace(resolve_path(name))
    except (OSError, RuntimeError) as error:  # torch.save raises RuntimeError on a full disk
        cause = getattr(error, "strerror", None) or "is the disk full?"
        raise OSError(f"cannot write {resolve_path(name)} ({cause})") from error
    finally:
        resolve_path(f".{name}.tmp").unlink(missing_ok=True)


@contextmanager
def read_run_file(path: Path, allow_other_scripts: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the contents of a saved file. Any failure to read or to use them names the file."""
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    try:
        if path.suffix == ".json":
            saved = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():  # torch.load does not verify checksums
                    raise zipfile.BadZipFile(member)
            saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] > FORMAT_VERSION:
            raise UsageError(f"{path} has a newer format; update {SCRIPT_NAME}")
        if saved["script"] != SCRIPT_NAME and not allow_other_scripts:
            raise UsageError(f"{path} belongs to {saved['script']}; run that script")
        yield migrate_format_1(saved) if saved["format"] == 1 else saved
    except (UsageError, PermissionError, MemoryError, torch.OutOfMemoryError):
        raise  # not caused by the file's contents
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
        raise UsageError(f"{path} is damaged, or does not fit this script ({cause})") from error


def migrate_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    if "state" in saved or "agent" in saved:
        migrate_components(saved.get("state") or {"agent": saved["agent"]})
    history = {"script_sha256": [], "total_timesteps_history": [saved["args"]["total_timesteps"]]}
    return saved | history | {"args": FORMAT_1_FLAGS | saved["args"], "evaluations": {}}


def load_weights(module: nn.Module, weights: dict[str, Tensor], source_dir: Path) -> None:
    expected, actual = (
        {name: list(tensor.shape) for name, tensor in state.items()}
        for state in (module.state_dict(), weights)
    )
    if names := [name for name in expected | actual if expected.get(name) != actual.get(name)]:
        shapes = (f"{name} is {actual.get(name)}, expected {expected.get(name)}" for name in names)
        raise UsageError(f"the shapes in {source_dir} do not match: {'; '.join(shapes)}")
    module.load_state_dict(weights)


def check_available_memory(required_bytes: int, flags: str) -> None:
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
        raise UsageError(f"this run needs {sizes} is available; lower {flags}")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert_flag(value: Any, annotation: Any) -> Any:
    """Convert a string or NumPy scalar to a flag's type. ValueError says what was expected."""
    value = value.item() if isinstance(value, np.generic) else value
    kind, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    choices = {str(c).lower(): c for k in kinds if get_origin(k) is Literal for c in get_args(k)}
    if value is None and NoneType in kinds:
        return None
    if (token := str(value).strip().lower()) in choices:
        return choices[token]
    if int in kinds or float in kinds:
        low, high = next((m for m in metadata if isinstance(m, Range)), (-math.inf, math.inf))
        with suppress(TypeError, ValueError):
            if low <= (number := float(value)) <= high and (float in kinds or number.is_integer()):
                return number if float in kinds else int(number)
        noun = "a number" if float in kinds else "an integer"
        raise ValueError(f"expected {noun} from {low:.10g} to {high:.10g}")
    if choices or (kind is bool and value not in (False, True)):
        raise ValueError(f"expected one of {', '.join(choices or ['True', 'False'])}")
    if get_origin(kind) is dict:
        text = value if isinstance(value, str) else json.dumps(make_serializable(value, "Args"))
        with suppress(json.JSONDecodeError):
            if isinstance(value := json.loads(text), dict):
                return value
        raise ValueError("""expected a JSON object, such as '{"name": true}'""")
    if Path in kinds:
        return Path(value).expanduser()
    if (container := get_origin(kind)) in (tuple, list):
        return container(Path(item) if Path in get_args(kind) else item for item in value)
    return value


def convert_args(args: Args) -> Args:
    values: dict[str, Any] = {}
    for flag in fields(args):
        try:
            values[flag.name] = convert_flag(value := getattr(args, flag.name), flag.type)
        except ValueError as error:
            raise UsageError(f"{format_flag(flag.name)} {value}: {error}") from error
    return replace(Args(**values), device=str(args.device).lower())


def read_args(path: Path) -> Args:
    with read_run_file(path) as saved:
        expects_checkpoint = saved.get("step", 1) > 0  # format 1 does not record it
        if expects_checkpoint and not any(path.parent.glob("*.pt")):
            raise UsageError(f"{path.parent} has logs but no checkpoint.pt; use a new --run-dir")
        flags = {name: v for name, v in saved["args"].items() if name not in UNSAVED_FLAGS}
        return convert_args(Args(**flags))


def load_saved_args(args: Args) -> Args | None:
    """Return the flags of the run in --run-dir, or None for a new run."""
    if args.eval_only:
        if not args.run_dir:
            raise UsageError("--eval-only requires the --run-dir of a trained agent")
        return read_args(args.run_dir / "agent.pt")
    if not args.run_dir or not any(args.run_dir.glob("[!.]*")):
        return None
    if not (config_path := args.run_dir / "config.json").exists():
        raise UsageError(f"--run-dir {args.run_dir} has files but no config.json; use an empty one")
    saved_args = read_args(config_path)
    paths = [args.run_dir / "agent.pt", args.run_dir / "checkpoint.pt"]
    if path := next(filter(Path.exists, paths), None):
        check_immutable_flags(saved_args, read_args(path), f"{config_path} was edited; restore it")
    return saved_args


def check_immutable_flags(args: Args, saved_args: Args, advice: str) -> None:
    mutable_flags = MUTABLE_FLAGS | ({"seed", *ENV_FLAGS} if args.eval_only else set())
    for name, saved_value in vars(saved_args).items():
        value = getattr(args, name)
        is_extension = name == "total_timesteps" and value > saved_value
        if value != saved_value and name not in mutable_flags and not is_extension:
            raise UsageError(f"{format_flag(name)} {value}: the run has {saved_value}; {advice}")


def validate_args(args: Args) -> Args:
    """Return `args` in canonical types, if they are valid and agree with the run in --run-dir."""
    args = convert_args(args)
    args = replace(args, env_id=resolve_env_id(args.env_id))
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if args.device not in (devices := ["auto", "cpu", *(["cuda", *gpus] if gpus else [])]):
        raise UsageError(f"--device {args.device}: expected one of {', '.join(devices)}")
    saved_args, advice = load_saved_args(args), "omit the flag, or use a new --run-dir"
    if saved_args and args.run_dir and any(args.run_dir.glob("*.pt")):
        check_immutable_flags(args, saved_args, advice)
    else:
        # Without a checkpoint flags may change, but saved ones would hide those of a new preset.
        if saved_args and vars(args).get("preset") != (preset := vars(saved_args).get("preset")):
            raise UsageError(f"--preset: the run has {preset}; {advice}")
        check_flag_combination(args)
    with preserve_rng_states(torch.device("cpu")):
        check_env(args, saved_args)
    return args


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Precedence: `argv`, then the run in --run-dir, then --preset, then the defaults in Args."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def pass_to_convert_flag(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if info.type is not int and info.type_origin not in (Literal, dict):
            return None
        choices = "{" + ",".join(map(str, get_args(info.type))) + "}"
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar={None: "INT", dict: "JSON"}.get(info.type_origin, choices),
            instance_from_str=lambda tokens: int(tokens[0]) if tokens[0].isdecimal() else tokens[0],
            is_instance=lambda value: isinstance(value, int | str | dict),
            str_from_instance=lambda value: [str(value)],
        )

    cli_args = convert_args(tyro.cli(Args, args=argv, registry=registry))
    preset = {name: value for name, value in vars(cli_args).items() if name == "preset"}
    default = load_saved_args(cli_args) or Args(**preset)
    if cli_args.eval_only:  # evaluate, and write nothing unless asked to
        episode_count = default.eval_episodes or Args.eval_episodes
        default = replace(default, eval_episodes=episode_count, capture_video=False)
    args = convert_args(tyro.cli(Args, args=argv, default=default, registry=registry))
    # A saved file must not name a module or a path for the environment to import or run.
    if args.env_id != cli_args.env_id and ":" in args.env_id:
        raise UsageError(f"the run imports a module; if you trust it, add --env-id {args.env_id}")
    options = json.dumps(args.env_kwargs)
    strings = re.findall(r'"((?:[^"\\]|\\.)*)"', options)
    if args.env_kwargs != cli_args.env_kwargs and re.search(r"[^\w -]", "".join(strings)):
        flag = f"--env-kwargs {shlex.quote(options)}"
        raise UsageError(f"the run's options may name code; if you trust them, add {flag}")
    return replace(args, env_id=resolve_env_id(args.env_id))


@preserve_rng_states(torch.device("cpu"))
def load_agent(source: Args | str | os.PathLike, *argv: str) -> Agent:
    """Load a trained agent from a run directory, with optional flags, or from `Args.run_dir`."""
    if not isinstance(source, Args):
        source = validate_args(parse_args([f"--run-dir={os.fspath(source)}", "--eval-only", *argv]))
    args = replace(convert_args(source), capture_video=False)
    assert args.run_dir
    with closing(open_eval_envs(args)) as envs:
        agent = make_agent(args, envs)
    with read_run_file(args.run_dir / "agent.pt") as saved:
        load_weights(agent, saved["agent"], args.run_dir)
    return agent


def train_or_evaluate(args: Args) -> None:
    """Evaluate without recording for --eval-only, and for a finished and evaluated run."""
    if args.run_dir and (args.run_dir / "agent.pt").exists():
        with read_run_file(args.run_dir / "agent.pt") as saved:
            step, seconds, weights = saved["step"], saved["seconds"], saved["agent"]
            is_recorded = saved["format"] == 1 or step in saved["evaluations"]
        is_finished = step >= get_final_step(args) and (is_recorded or not args.eval_episodes)
        if args.eval_only or is_finished:
            description = format_run_description(args := validate_args(args))
            agent, run_dir = load_agent(args), Path(args.run_dir or "")
            agent.load_state_dict(weights)  # a training process may have saved again since
            if not args.eval_only and (run_dir / f"videos/step-{step}.gif").exists():
                args = replace(args, capture_video=False)
            print_status(f"{description}, not training: the agent of step {step:,} in {run_dir}")
            print_report(
                run_dir, step, seconds, evaluate_agent(agent, args, step, run_dir.joinpath)[1]
            )
            return
    train(args)


def main(argv: Sequence[str] | None = None) -> int:
    """Train, resume or evaluate, and return the exit status."""
    try:
        train_or_evaluate(parse_args(argv))
    except SystemExit as stop:  # a signal, --help or an unknown flag
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UsageError, OSError, FloatingPointError) as error:
        print_status(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except Exception:  # such as a bug in the environment
        print_status(traceback.format_exc())
        return 1
    return 0


# shared: entry point
if __name__ == "__main__" and "__file__" in globals():  # a notebook cell has no __file__
    # TensorBoard's thread passes a write error on to the main thread, which reports it.
    threading.excepthook = lambda hook: print_status(f"error in a thread: {hook.exc_value}")
    sys.exit(main())
# end shared
