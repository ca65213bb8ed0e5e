# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = ["filelock>=3.32.7", "gymnasium[classic-control]>=1.4", "numpy>=2.5.5",
#     "pillow>=13.1", "pydantic>=2.14.4", "tensorboard>=2.22", "torch>=2.16", "tqdm>=4.70.2",
#     "tyro>=1.0.17"]
# ///
"""Proximal policy optimization (PPO) for continuous actions. https://arxiv.org/abs/1707.06347

Collect a rollout from N environments, estimate each action's advantage, then run a few epochs of
minibatch updates whose clipped objective keeps the policy close to the one that collected it.

    python ppo_pendulum.py --env-id Pendulum-v1 --run-dir runs/pendulum   # train
    python ppo_pendulum.py --run-dir runs/pendulum                        # resume
    python ppo_pendulum.py --run-dir runs/pendulum --eval-only --capture-video

`--preset mujoco` is tuned for MuJoCo. The defaults differ from Schulman et al. 2017 in these ways:

- Shorter rollouts in more environments, larger minibatches, 6 epochs instead of 10, a larger
  learning rate, and a smaller discount and lambda, which all suit short runs.
- The learning rate and a small entropy bonus are annealed. Hidden layers use LayerNorm and ReLU.
- Observations and value targets are normalized by their running mean and variance.
- Advantages are normalized, and the gradient norm is clipped.
- The CNN for images is padded, ends in LayerNorm, and learns more slowly than the MLPs.
- A truncated episode bootstraps from the value of its last state.

Shapes: T rollout steps, N environments, B batch size, A action dimensions.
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
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator
from pydantic.dataclasses import dataclass
from pydantic_core import ArgsKwargs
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
    """Train PPO with continuous actions. One step is one action in one environment."""

    env_id: str = "Pendulum-v1"  # Gymnasium id; module:EnvId imports the module first.
    preset: Literal["standard", "mujoco"] = "standard"  # Defaults; explicit flags override them.
    seed: NonNegativeInt = 1  # Seed for weight initialization, environments and sampling.
    total_timesteps: PositiveInt = 100_000  # Length of the run and of the annealing schedules.
    num_envs: EnvCount = 16  # Number of parallel environments.
    num_steps: PositiveInt = 64  # Rollout length per environment.
    num_minibatches: PositiveInt = 4  # Minibatches per epoch.
    update_epochs: PositiveInt = 6  # Epochs per rollout.
    learning_rate: PositiveFraction = 1.5e-3  # Adam learning rate.
    gamma: Fraction = 0.98  # Discount factor.
    gae_lambda: Fraction = 0.8  # GAE lambda: 0 is the one-step TD error, 1 is Monte Carlo.
    initial_log_std: Annotated[float, Field(ge=-10, le=2)] = -0.5  # For actions from -1 to 1.
    clip_coef: PositiveFloat = 0.2  # Clip range (epsilon) of the probability ratio.
    ent_coef: NonNegativeFloat = 0.01  # Entropy bonus coefficient.
    vf_coef: NonNegativeFloat = 0.5  # Coefficient of the value loss, which is 0.5 * MSE.
    max_grad_norm: PositiveFloat = 0.5  # Maximum L2 norm for gradient clipping.
    target_kl: NonNegativeFloat | None = None  # No more epochs after one whose KL exceeds it.
    anneal_lr: bool = True  # Anneal --learning-rate linearly to 0.
    anneal_clip: bool = False  # Anneal --clip-coef linearly to 0.
    anneal_ent: bool = True  # Anneal --ent-coef linearly to 0.
    norm_adv: bool = True  # Normalize advantages per minibatch.
    clip_vloss: bool = False  # Clip the value update to --clip-coef.
    norm_obs: bool = True  # Normalize vector observations by their running mean and variance.
    norm_value: bool = True  # Normalize value targets by their running mean and variance.
    layer_norm: bool = True  # Apply LayerNorm in the hidden layers.
    activation: Literal["relu", "tanh"] = "relu"  # Nonlinearity of the hidden layers.
    hidden_size: PositiveInt = 64  # Units in each of the two hidden layers.
    network: Literal["auto", "mlp"] = "auto"  # auto gives each image a CNN; mlp flattens images.
    pad_images: bool = True  # Pad images, or the CNN's strides skip their last rows and columns.

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON object for the environment.
    vectorization_mode: Literal["sync", "async"] = "sync"  # async uses a process per environment.
    train_max_steps: PositiveInt | None = None  # Truncate training episodes at this length.
    eval_every: PositiveInt = 250_000  # Evaluation interval in steps. A final one always runs.
    eval_policy: Literal["greedy", "sample"] = "greedy"  # Action selection in evaluation.
    eval_max_steps: PositiveInt = 10_000  # Evaluation time limit, if none is registered.
    device: str = "auto"  # cpu, cuda or cuda:N; auto is cpu, which is faster for small networks.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # Of a CNN; bfloat16 where native.
    num_threads: ThreadCount = "auto"  # Torch threads; auto is 1, and shards a CNN over the cores.

    run_dir: Directory | None = None  # Where to write (default: new, in runs/), or a run to resume.
    init_from: Directory | None = None  # Run directory whose agent a new run starts from.
    stop_at: PositiveInt | None = None  # Evaluate and exit once this step is reached.
    eval_only: bool = False  # Evaluate the agent in --run-dir without training.
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # Per evaluation; 0 disables it.
    capture_video: bool = False  # Record each evaluation's first episode to videos/step-N.gif.
    log_every: PositiveInt = 1000  # TensorBoard logging interval in steps.
    save_every: NonNegativeFloat = 60  # Minimum checkpoint interval in seconds.

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @model_validator(mode="before")
    @classmethod
    def apply_preset(cls, arguments: ArgsKwargs) -> ArgsKwargs:
        flags = arguments.kwargs or {}
        return ArgsKwargs(arguments.args, PRESETS.get(flags.get("preset", ""), {}) | flags)


PRESETS: dict[str, dict[str, Any]] = {
    "standard": {},
    "mujoco": {  # Gymnasium's locomotion environments
        "total_timesteps": 1_000_000,
        "num_envs": 32,
        "num_steps": 128,
        "num_minibatches": 8,
        "learning_rate": 1e-3,
        "gamma": 0.995,
        "gae_lambda": 0.9,
        "initial_log_std": -1.1,
        "ent_coef": 0.0,
        "hidden_size": 128,
    },
}


# Algorithm


class Trainer:
    """The training state and loop. `components` lists what a checkpoint saves and restores."""

    def __init__(self, args: Args) -> None:
        check_minibatches(args)
        self.args, self.device = args, select_device(args)
        self.envs = Envs(args, args.num_envs)
        torch.manual_seed(args.seed)  # after the environments, whose constructors may seed torch
        self.agent = make_agent(args, self.envs)
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), args.learning_rate, eps=1e-5, fused=True
        )
        self.components = {"agent": self.agent, "optimizer": self.optimizer}

    def run_iterations(self, start_step: int = 0) -> Generator[IterationResult]:
        """Algorithm 1 of the paper: collect a rollout, estimate advantages, and optimize."""
        args = self.args
        with limit_torch_threads(args.num_threads):
            self.envs.reset(sample_env_seed(), start_step)
            for step in range(start_step, args.total_timesteps, args.batch_size):
                rollout = self.collect_rollout()
                batch = self.make_batch(rollout)
                metrics = self.update_agent(batch, remaining=1 - step / args.total_timesteps)
                # After the update, which must normalize observations as the rollout did.
                self.agent.update_obs_statistics(batch.obs)
                yield IterationResult(step + args.batch_size, metrics, self.envs.pop_episodes())

    def collect_rollout(self) -> Rollout:
        steps = []
        with torch.inference_mode():
            for _ in range(self.args.num_steps):
                obs = self.envs.obs
                action = self.agent.sample_action(obs)
                next_obs, reward, terminated, truncated = self.envs.step(action)
                steps.append(Rollout(obs, action, next_obs, reward, terminated, truncated))
        columns = zip(*steps, strict=True)  # for each field, T tensors [N, ...]
        return Rollout._make(torch.stack(column).to(self.device) for column in columns)

    @torch.no_grad()
    def make_batch(self, rollout: Rollout) -> Batch:
        """Flatten [T, N] to [B], and add what the rollout's policy and critic predict."""
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
        log_prob, _, value = self.agent.evaluate_actions(obs, action)
        advantage, value_target = self.compute_advantages(rollout, value)
        return Batch(obs, action, log_prob, value, advantage, value_target)

    @torch.no_grad()
    def compute_advantages(self, rollout: Rollout, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return advantages [B] and normalized value targets [B], given normalized values [B].

        The critic predicts (return - mean) / std, so that one learning rate suits any reward scale.
        `value_scale` keeps that mean and std over all value targets so far, and is updated here.
        """
        value_scale = self.agent.value_scale
        value = value_scale.denormalize(value)
        next_value = value_scale.denormalize(self.agent.get_value(rollout.next_obs.flatten(0, 1)))
        advantage = compute_gae(
            rollout.reward,
            value.view_as(rollout.reward),
            next_value.view_as(rollout.reward),
            rollout.terminated,
            rollout.truncated,
            gamma=self.args.gamma,
            gae_lambda=self.args.gae_lambda,
        ).flatten()
        value_target = value + advantage
        value_scale.update_statistics(value_target)
        return advantage, value_scale.normalize(value_target)

    def update_agent(self, batch: Batch, remaining: float) -> dict[str, Any]:
        """Train on `batch`, and return the last epoch's metrics. `remaining` falls from 1 to 0."""
        args = self.args
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        lr_factor = remaining if args.anneal_lr else 1
        clip_coef = args.clip_coef * (remaining if args.anneal_clip else 1)
        ent_coef = args.ent_coef * (remaining if args.anneal_ent else 1)
        for group in self.optimizer.param_groups:  # each stores its own rate on the first call
            group["lr"] = lr_factor * group.setdefault("initial_lr", group["lr"])

        for _ in range(args.update_epochs):
            minibatch_metrics = []
            permutation = torch.randperm(args.batch_size).to(self.device)
            for indices in permutation.chunk(args.num_minibatches):
                minibatch = Batch._make(tensor.index_select(0, indices) for tensor in batch)
                loss, metrics = self.compute_loss(minibatch, clip_coef, ent_coef)
                self.optimizer.zero_grad()
                loss.backward()
                grad_norm = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
                self.optimizer.step()
                minibatch_metrics.append(metrics | {"losses/grad_norm": grad_norm})
            epoch_metrics = average_metrics(minibatch_metrics)
            if args.target_kl is not None and epoch_metrics["losses/approx_kl"] > args.target_kl:
                break
        return epoch_metrics | {
            "losses/explained_variance": explained_variance(batch.value, batch.value_target),
            "charts/learning_rate": args.learning_rate * lr_factor,
            "charts/clip_coef": clip_coef,
            "charts/ent_coef": ent_coef,
        }

    def compute_loss(
        self, batch: Batch, clip_coef: float, ent_coef: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of one minibatch (Schulman et al. 2017, eq. 9), and the metrics to log."""
        args, advantage = self.args, batch.advantage
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        # log pi(a|s) [B], the policy's mean entropy, and V(s) [B]
        log_prob, entropy, value = self.agent.evaluate_actions(batch.obs, batch.action)
        policy_loss = ppo_loss(log_prob, batch.log_prob, advantage, clip_coef=clip_coef)
        value_clip_coef = clip_coef if args.clip_vloss else None
        value_loss = critic_loss(value, batch.value, batch.value_target, clip_coef=value_clip_coef)
        loss = policy_loss + args.vf_coef * value_loss - ent_coef * entropy

        log_ratio = log_prob.detach() - batch.log_prob
        approx_kl, clipfrac = approx_kl_and_clipfrac(log_ratio, clip_coef=clip_coef)
        return loss, {
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropy,
            "losses/approx_kl": approx_kl,
            "losses/clipfrac": clipfrac,
        }


def make_agent(args: Args, envs: Envs) -> Agent:
    shard_count = torch.get_num_threads() if args.num_threads == "auto" else 1
    make_cnn = partial(
        ImageEncoder, is_padded=args.pad_images, shard_count=shard_count, dtype=select_dtype(args)
    )
    with limit_torch_threads(1):  # orthogonal initialization depends on the thread count
        agent = Agent(
            get_obs_layout(envs),
            envs.action_size,
            hidden_size=args.hidden_size,
            initial_log_std=args.initial_log_std,
            norm_obs=args.norm_obs,
            norm_value=args.norm_value,
            layer_norm=args.layer_norm,
            activation=args.activation,
            make_cnn=make_cnn,
        )
    return agent.to(select_device(args))


def average_metrics(records: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.stack([r[tag].detach() for r in records]).mean() for tag in records[0]}


def check_minibatches(args: Args) -> None:
    if args.batch_size % args.num_minibatches or args.batch_size < 2 * args.num_minibatches:
        raise UsageError(
            f"--num-minibatches {args.num_minibatches} must divide --num-envs * --num-steps"
            f" ({args.batch_size}) into minibatches of at least 2 samples"
        )


class IterationResult(NamedTuple):
    step: int  # total environment steps after this iteration
    metrics: dict[str, Any]  # a float or a scalar tensor for each TensorBoard tag
    episodes: list[Episode]  # those that ended in this iteration


class UsageError(Exception):
    """An invalid flag, environment or input file (exit status 2)."""


# Equations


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


def ppo_loss(
    log_prob: Tensor,  # [B] log pi(a|s) under the current policy
    old_log_prob: Tensor,  # [B] log pi(a|s) under the rollout policy
    advantage: Tensor,  # [B]
    *,
    clip_coef: float,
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
    clip_coef: float | None,
) -> Tensor:
    """0.5 * the mean squared error, with value clipping unless `clip_coef` is None."""
    squared_error = (value - target).square()
    if clip_coef is not None:
        clipped_value = value.clamp(old_value - clip_coef, old_value + clip_coef)
        squared_error = torch.maximum(squared_error, (clipped_value - target).square())
    return 0.5 * squared_error.mean()


def approx_kl_and_clipfrac(log_ratio: Tensor, *, clip_coef: float) -> tuple[Tensor, Tensor]:
    """A non-negative estimate of KL(old, new), and the fraction of ratios that are clipped."""
    ratio_minus_one = log_ratio.expm1()
    return (ratio_minus_one - log_ratio).mean(), (ratio_minus_one.abs() > clip_coef).float().mean()


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one that is no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


# Buffer


class Rollout(NamedTuple):
    """T steps of N environments."""

    obs: Tensor  # [T, N, ...]
    action: Tensor  # [T, N, ...]
    next_obs: Tensor  # [T, N, ...] before autoreset
    reward: Tensor  # [T, N]
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]


class Batch(NamedTuple):
    obs: Tensor  # [B, ...]
    action: Tensor  # [B, A]
    log_prob: Tensor  # [B] under the rollout policy
    value: Tensor  # [B] the rollout critic's normalized output, which --clip-vloss stays near
    advantage: Tensor  # [B]
    value_target: Tensor  # [B] normalized by statistics that include this batch


# Network


class Agent(nn.Module):
    """A diagonal Gaussian actor, and a critic of the normalized return."""

    def __init__(
        self,
        obs_shape: tuple[int, ...] | list[ObsPart],
        action_size: int,
        *,
        hidden_size: int = 64,
        initial_log_std: float = -0.5,
        norm_obs: bool = True,
        norm_value: bool = True,
        layer_norm: bool = True,
        activation: str = "relu",
        make_cnn: Callable | None = None,  # from an image's shape; ImageEncoder by default
    ) -> None:
        super().__init__()
        self.trunk: Any = make_trunk(obs_shape, make_cnn or ImageEncoder, norm_obs)
        feature_size: Any = obs_shape[0] if self.trunk is None else self.trunk.out_features
        self.obs_scale = ObsNormalizer(feature_size, norm_obs) if self.trunk is None else None
        self.value_scale = ValueNormalizer(norm_value)
        make_head = partial(make_mlp, layer_norm=layer_norm, activation=activation)
        # gain=0.01 centers the initial policy between the bounds.
        self.actor = make_head(feature_size, hidden_size, action_size, gain=0.01)
        self.log_std = nn.Parameter(torch.full((action_size,), initial_log_std))
        # gain=0 makes the initial values 0, so that only rewards determine the first targets.
        self.critic = make_head(feature_size, hidden_size, 1, gain=0)

    def encode(self, obs: Tensor) -> Tensor:
        """Map vectors or images [B, ...] to the features that the actor and the critic take."""
        if self.obs_scale is not None:
            obs = self.obs_scale(obs)
        return obs if self.trunk is None else self.trunk(obs)

    def update_obs_statistics(self, obs: Tensor) -> None:
        if self.obs_scale is not None:
            self.obs_scale.update_statistics(obs)
        elif isinstance(self.trunk, PackedEncoder):
            self.trunk.update_statistics(obs)

    def get_value(self, obs: Tensor) -> Tensor:
        return self.critic(self.encode(obs)).squeeze(-1)

    def forward(self, obs: Tensor) -> Tensor:
        """Map `obs` [B, ...] to the policy's mean [B, A]."""
        return self.actor(self.encode(obs))

    def sample_action(self, obs: Tensor) -> Tensor:
        mean = self(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean)

    def evaluate_actions(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-probabilities [B] of `action`, the mean entropy and the values [B]."""
        features = self.encode(obs)
        log_prob = gaussian_log_prob(action, self.actor(features), self.log_std)
        return log_prob, gaussian_entropy(self.log_std), self.critic(features).squeeze(-1)

    @torch.no_grad()
    def act(self, obs: Tensor | np.ndarray) -> Tensor:
        """Return greedy actions [B, A], on the CPU."""
        return self(convert_to_tensor(obs)).cpu()


def gaussian_log_prob(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The log-density [B] of `action` [B, A] under a diagonal Gaussian."""
    z = (action - mean) / log_std.exp()
    return -(0.5 * z.square() + (log_std + 0.5 * math.log(2 * math.pi))).sum(-1)


def gaussian_entropy(log_std: Tensor) -> Tensor:
    """The entropy of a diagonal Gaussian, which does not depend on its mean."""
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


def make_mlp(
    in_features: int,
    hidden_size: int,
    out_features: int,
    *,
    gain: float,
    layer_norm: bool = True,
    activation: str = "relu",
) -> nn.Module:
    layers = nn.Sequential()
    for size in in_features, hidden_size:
        norm = nn.LayerNorm(hidden_size, elementwise_affine=False) if layer_norm else nn.Identity()
        layers.extend([init_layer(nn.Linear(size, hidden_size)), norm])
        layers.append(nn.Tanh() if activation == "tanh" else nn.ReLU())
    return layers.append(init_layer(nn.Linear(hidden_size, out_features), gain))


def init_layer(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights times `gain`, and zero biases."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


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


class ValueNormalizer(RunningMeanStd):
    """Converts between returns and the critic's normalized outputs, without clipping."""

    def __init__(self, is_enabled: bool = True) -> None:
        super().__init__()
        self.is_enabled = is_enabled

    def normalize(self, value: Tensor) -> Tensor:
        return (value - self.mean) / (self.var + 1e-8).sqrt() if self.is_enabled else value

    def denormalize(self, output: Tensor) -> Tensor:
        return output * (self.var + 1e-8).sqrt() + self.mean if self.is_enabled else output


def make_trunk(obs_shape: tuple | list[ObsPart], make_cnn: Callable, norm_obs: bool) -> Any:
    """Return the encoder for observations that have images, or None for vectors."""
    if isinstance(obs_shape, list):
        return PackedEncoder(obs_shape, make_cnn, norm_obs)
    return make_cnn(obs_shape) if len(obs_shape) > 1 else None


class ImageEncoder(nn.Module):
    """Maps uint8 images [B, *obs_shape] to features [B, 256]. Axes under 32 are channels.

    It splits a batch among `shard_count` CPU threads, unless it has a type of layer that is not
    listed, such as BatchNorm. Unlike torch's own threads, these do not stall beside a busy core.
    """

    SHARDABLE_TYPES = (nn.Sequential, nn.Conv2d, nn.Linear, nn.ReLU, nn.LayerNorm, nn.Flatten)
    out_features = 256

    def __init__(
        self,
        obs_shape: tuple[int, ...],
        *,
        is_padded: bool = True,
        shard_count: int = 1,
        dtype: torch.dtype = torch.float32,  # in training mode; eval mode uses float32
    ) -> None:
        super().__init__()
        self.obs_shape, self.shard_count, self.dtype = tuple(obs_shape), shard_count, dtype
        self.spatial_dims = [dim for dim, size in enumerate(obs_shape, 1) if size >= 32]
        pixels = self.convert_obs(torch.zeros(1, *obs_shape))
        # The receptive field is 20 pixels and the total stride is 8, so pad to 20 + 8 * k pixels.
        padding: Any = [math.ceil((20 - size) % 8 / 2) * is_padded for size in pixels.shape[2:]]
        # At the MLPs' learning rate, a CNN overfits the noise in each image's advantage. LayerNorm
        # cancels the weights' scale, so a larger gain only lowers the effective learning rate.
        gain = 20 * math.sqrt(2)
        self.layers = nn.Sequential(
            init_layer(nn.Conv2d(pixels.shape[1], 16, 8, 4, padding), gain),
            nn.ReLU(inplace=True),
            init_layer(nn.Conv2d(16, 32, 4, 2), gain),
            nn.Flatten(),  # before the ReLU, whose gradient is slow between memory formats
            nn.ReLU(inplace=True),
        )
        linear = nn.Linear(self.layers(pixels).shape[1], self.out_features)
        self.layers.append(init_layer(linear, gain))
        self.layers.append(nn.LayerNorm(self.out_features, elementwise_affine=False))

    def convert_obs(self, obs: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return floats [B, C, H, W] in [-1, 1], in the faster channels-last memory format."""
        pixels = obs.movedim(self.spatial_dims, [1, 2]).unsqueeze(-1).flatten(3)  # [B, H, W, C]
        pixels = pixels.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return pixels.sub_(127.5).div_(127.5).movedim(-1, 1)

    def apply_layers(self, obs: Tensor, needs_grad: bool) -> Tensor:
        pixels = self.convert_obs(obs, self.dtype if self.training else torch.float32)
        with autocast_like(pixels), torch.set_grad_enabled(needs_grad):  # both are thread-local
            return self.layers(pixels).float()

    def forward(self, obs: Tensor) -> Tensor:
        if obs.shape[1:] != self.obs_shape:  # the layers take some other shapes too
            raise ValueError(f"each image has shape {obs.shape[1:]}: expected {self.obs_shape}")
        obs = obs.to(next(self.parameters()).device)
        function = partial(self.apply_layers, needs_grad=torch.is_grad_enabled())
        layers = [module for module in self.modules() if module is not self]
        is_shardable = all(type(layer) in self.SHARDABLE_TYPES for layer in layers)
        if self.training and is_shardable and obs.is_cpu and not obs.requires_grad:
            shard_count = min(self.shard_count, len(obs) // 16, 8)
            if shard_count > 1:
                parameters = [each for each in self.parameters() if each.requires_grad]
                return ParallelApply.apply(function, obs.tensor_split(shard_count), *parameters)
        return function(obs)


def autocast_like(input: Tensor) -> torch.autocast:
    """Run layers in the dtype of `input`, while their parameters stay float32."""
    device_type = "cuda" if input.is_cuda else "cpu"
    return torch.autocast(device_type, torch.bfloat16, enabled=input.dtype == torch.bfloat16)


class ParallelApply(torch.autograd.Function):
    """Gives each shard its own thread in both passes, and sums gradients in a fixed order."""

    pool = ThreadPoolExecutor(8)  # its threads start on first use

    @staticmethod
    def forward(ctx: Any, function: Callable, shards: list[Tensor], *parameters: Tensor) -> Tensor:
        outputs = list(ParallelApply.pool.map(function, shards))
        ctx.save_for_backward(*outputs)
        ctx.parameters = parameters
        return torch.cat(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        outputs, create_graph = ctx.saved_tensors, torch.is_grad_enabled()

        def differentiate(output: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
            options = {"retain_graph": True, "create_graph": create_graph}  # until ctx is freed
            return torch.autograd.grad(output, ctx.parameters, gradient, **options)

        shard_gradients = gradients[0].tensor_split(len(outputs))
        results = ParallelApply.pool.map(differentiate, outputs, shard_gradients)
        return None, None, *(sum(terms[1:], terms[0]) for terms in zip(*results, strict=True))


class ObsPart(NamedTuple):
    """An image or a vector, within a flattened observation."""

    shape: tuple[int, ...]
    pixel_range: tuple[float, float] | None = None  # None for a vector

    def get_byte_count(self) -> int:
        return math.prod(self.shape) * (1 if self.pixel_range else torch.float64.itemsize)


def pack_obs(obs: Tensor, parts: list[ObsPart]) -> Tensor:
    """Convert flattened `obs` [B, size] to bytes: 1 for each pixel, and 8 for each other value."""
    chunks, sizes = [], [math.prod(part.shape) for part in parts]
    for part, values in zip(parts, obs.split(sizes, 1), strict=True):
        if part.pixel_range:
            low, high = part.pixel_range
            chunks.append(((values - low) * (255 / (high - low))).round().clamp(0, 255).byte())
        else:
            chunks.append(values.double().contiguous().view(torch.uint8))
    return torch.cat(chunks, 1)


class PackedEncoder(nn.Module):
    """Concatenates each image's CNN features and each normalized vector of a packed observation."""

    def __init__(self, parts: list[ObsPart], make_cnn: Callable, norm_obs: bool = True) -> None:
        super().__init__()
        self.parts, self.byte_counts = parts, [part.get_byte_count() for part in parts]
        self.encoders, self.out_features = nn.ModuleList(), 0
        for shape, pixel_range in parts:
            encoder: Any = make_cnn(shape) if pixel_range else ObsNormalizer(shape[0], norm_obs)
            self.encoders.append(encoder)
            self.out_features += encoder.out_features if pixel_range else shape[0]

    def unpack_obs(self, obs: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Yield each part's encoder, and its values [B, *shape]."""
        if obs.dtype != torch.uint8 or obs.shape[1:] != (sum(self.byte_counts),):
            obs = pack_obs(obs.flatten(1), self.parts)  # `act` takes them unpacked
        chunks = obs.split(self.byte_counts, 1)
        for encoder, part, chunk in zip(self.encoders, self.parts, chunks, strict=True):
            values = chunk if part.pixel_range else chunk.flatten().clone().view(torch.float64)
            yield encoder, values.view(-1, *part.shape)

    def update_statistics(self, obs: Tensor) -> None:
        for encoder, values in self.unpack_obs(obs):
            if isinstance(encoder, ObsNormalizer):
                encoder.update_statistics(values)

    def forward(self, obs: Tensor) -> Tensor:
        features = [encoder(values) for encoder, values in self.unpack_obs(obs)]
        # Scale each part to the L2 norm of an image's features, which would dominate otherwise.
        image_size = ImageEncoder.out_features
        return torch.cat([each * math.sqrt(image_size / each.shape[1]) for each in features], 1)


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
    """Return the action size, and a function from agent actions [N, A] to environment actions."""
    if not (isinstance(space, Box) and space.is_bounded() and space.dtype.kind == "f"):
        raise UsageError(f"unsupported action space {space}; for integers, use ppo_cartpole.py")
    center, half_range = space.low / 2 + space.high / 2, space.high / 2 - space.low / 2

    def decode(action: np.ndarray) -> np.ndarray:
        """Map -1 and 1 to the bounds. The agent learns from the unclipped action."""
        scaled = center + half_range * action.reshape(-1, *space.shape)
        return scaled.clip(space.low, space.high).astype(space.dtype)

    return math.prod(space.shape), decode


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
    space = env.observation_space
    if args.network == "mlp" or not any(get_pixel_range(leaf) for leaf in list_leaf_spaces(space)):
        return EnvAdapter(env, make_vector_space(space))
    is_uint8_image = isinstance(space, Box) and space.dtype == np.uint8
    return EnvAdapter(env, space) if is_uint8_image else PackedEnvAdapter(env)


def list_leaf_spaces(space: gym.Space) -> list[Any]:
    """Return the spaces within any Dict and Tuple, in the order of `gym.spaces.flatten`."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return [space]
    children = space.values() if isinstance(space, gym.spaces.Dict) else space
    return [leaf for child in children for leaf in list_leaf_spaces(child)]


def get_pixel_range(space: gym.Space) -> tuple[float, float] | None:
    """Return the bounds of an image, which has two axes of 32 or more, or else None."""
    if not isinstance(space, Box) or sum(size >= 32 for size in space.shape) != 2:
        return None
    bounds = float(space.low.min()), float(space.high.max())
    if space.dtype == np.uint8 and bounds[1] > 127:
        return 0.0, 255.0
    return bounds if space.dtype.kind == "f" and bounds in [(0, 1), (-1, 1), (0, 255)] else None


def list_obs_parts(space: gym.Space) -> list[ObsPart]:
    parts = []
    for leaf in list_leaf_spaces(space):
        pixel_range = get_pixel_range(leaf)
        parts.append(ObsPart((leaf if pixel_range else make_vector_space(leaf)).shape, pixel_range))
    return parts


def get_obs_layout(envs: Envs) -> tuple[int, ...] | list[ObsPart]:
    """Return the shape of a vector or a uint8 image, or the parts of a packed observation."""
    space = envs.vector_env.single_observation_space
    if space.dtype == np.uint8 and len(space.shape) == 1:
        return list_obs_parts(envs.vector_env.get_attr("source_space")[0])
    return space.shape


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


class PackedEnvAdapter(EnvAdapter):
    """Packs a float image, or images and other values, so that a pixel is stored in one byte."""

    def __init__(self, env: gym.Env) -> None:
        self.parts = list_obs_parts(env.observation_space)
        byte_count = sum(part.get_byte_count() for part in self.parts)
        super().__init__(env, Box(0, 255, (byte_count,), np.uint8))

    def convert_obs(self, obs: Any) -> np.ndarray:
        values = np.asarray(gym.spaces.flatten(self.source_space, obs))
        return pack_obs(convert_finite("observation", values)[None], self.parts)[0].numpy()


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


def select_dtype(args: Args) -> torch.dtype:
    if args.precision == "float32":
        torch.backends.cudnn.allow_tf32 = False  # its default has a 10-bit mantissa
    if args.precision != "auto":
        return getattr(torch, args.precision)
    if select_device(args).type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if is_native else torch.float32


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

import ctypes
import hashlib
import importlib
import json
import platform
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
    trainer = Trainer(args)
    if trainer.agent.trunk is not None:  # batches of images are large, so never return memory
        configure_malloc(M_MMAP_MAX=0, M_TRIM_THRESHOLD=-1)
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


def configure_malloc(**options: int) -> None:
    """Make glibc reuse freed memory in all threads: page faults on large temporaries are slow."""
    codes = {"M_TRIM_THRESHOLD": -1, "M_MMAP_THRESHOLD": -3, "M_MMAP_MAX": -4, "M_ARENA_MAX": -8}
    if platform.libc_ver()[0] == "glibc":
        for name, value in (options | {"M_ARENA_MAX": 1}).items():
            ctypes.CDLL(None).mallopt(codes[name], value)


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
