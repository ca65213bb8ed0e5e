# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "ale-py>=0.12.1",
#     "filelock>=3.32.7",
#     "gymnasium>=1.4",
#     "numpy>=2.5.5",
#     "pillow>=13.1",
#     "psutil>=7.2.2",
#     "tensorboard>=2.22",
#     "torch>=2.16",
#     "tqdm>=4.70.2",
#     "tyro>=1.0.17",
# ]
# ///
"""Proximal policy optimization (PPO) for Atari. https://arxiv.org/abs/1707.06347

Collect a rollout from N environments, estimate each action's advantage, then run a few epochs of
minibatch updates whose clipped objective keeps the policy close to the one that collected it.

    python ppo_atari.py --env-id ALE/Breakout-v5 --run-dir runs/breakout   # train
    python ppo_atari.py --run-dir runs/breakout                            # resume
    python ppo_atari.py --run-dir runs/breakout --eval-only --capture-video

`--preset fast` is tuned for short runs. The defaults are the field's standard settings, which
differ from Schulman et al. 2017 in these ways:

- The default id has sticky actions. Ids that end in -v4 do not, like the paper's games.
- The Nature CNN, 4 epochs and a constant clip range, where the paper has the small CNN, 3 epochs
  and an annealed clip range. The value loss has a quarter of the paper's weight.
- Advantages are normalized, and the value update and the gradient norm are clipped.
- A truncated episode bootstraps from the value of its last state.

Shapes: T rollout steps, N environments, B batch size, A actions. Start at `Trainer`.
"""

import copy
import ctypes
import functools
import math
import platform
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch import Tensor, nn
from torch.nn import functional as F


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


# shared: presets
def apply_presets[T](cls: type[T]) -> type[T]:
    """Make `Args(preset=...)` take each flag that the caller omits from PRESETS."""
    initialize = cls.__init__

    @functools.wraps(initialize)
    def initialize_with_preset(self: T, *positional: Any, **flags: Any) -> None:
        flags |= zip(cls.__annotations__, positional, strict=False)
        initialize(self, **PRESETS.get(str(flags.get("preset")).strip().lower(), {}) | flags)

    cls.__init__ = initialize_with_preset  # type: ignore[assignment, method-assign]
    return cls


# end shared


@apply_presets
@dataclass(frozen=True)
class Args:
    """Train PPO on an Atari game. One step is one action in one environment (4 frames)."""

    env_id: str = "ALE/Breakout-v5"  # Gymnasium id; -v5 and -v0 use sticky actions, -v4 does not.
    preset: Literal["standard", "fast"] = "standard"  # Defaults; explicit flags override them.
    seed: Seed = 1  # Seed for weight initialization, environments and sampling.
    total_timesteps: PositiveInt = 10_000_000  # Length of the run and of the annealing schedules.
    num_envs: EnvCount = 8  # Number of parallel environments.
    num_steps: PositiveInt = 128  # Rollout length per environment.
    num_minibatches: PositiveInt = 4  # Minibatches per epoch.
    update_epochs: PositiveInt = 4  # Epochs per rollout.
    learning_rate: PositiveFraction = 2.5e-4  # Adam learning rate.
    gamma: Fraction = 0.99  # Discount factor.
    gae_lambda: Fraction = 0.95  # GAE lambda: 0 is the one-step TD error, 1 is Monte Carlo.
    clip_coef: PositiveFloat = 0.1  # Clip range (epsilon) of the probability ratio.
    ent_coef: NonNegativeFloat = 0.01  # Entropy bonus coefficient.
    vf_coef: NonNegativeFloat = 0.5  # Coefficient of the value loss, which is 0.5 * MSE.
    max_grad_norm: PositiveFloat = 0.5  # Maximum L2 norm for gradient clipping.
    target_kl: Annotated[float | None, Range(0, 100)] = None  # End an update above this approx_kl.
    anneal_lr: bool = True  # Anneal --learning-rate linearly to 0.
    anneal_clip: bool = False  # Anneal --clip-coef linearly to 0.
    anneal_ent: bool = False  # Anneal --ent-coef linearly to 0.
    norm_adv: bool = True  # Normalize advantages per minibatch.
    clip_vloss: bool = True  # Clip the value update to --clip-coef.
    norm_obs: bool = False  # Normalize pixels by running mean and variance instead of by 255.
    network: Literal["nature", "small"] = "nature"  # CNN of Mnih et al. 2015, or of 2013.
    shared_trunk: bool = True  # Share the encoder between actor and critic.
    eval_every: PositiveInt = 1_000_000  # Evaluation interval in steps. A final one always runs.

    # shared: Atari flags
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON; see EMULATOR_DEFAULTS.
    episodic_life: bool = True  # Treat a lost life as terminal in the learning targets.
    clip_rewards: bool = True  # Learn from the sign of the reward. Logs have the raw score.
    device: str = "auto"  # cpu, cuda or cuda:N; auto selects cuda if available.
    num_threads: ThreadCount = "auto"  # CPU cores to use; auto is all that the process may use.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is bfloat16 where native.
    compile: bool = False  # Apply torch.compile to acting and to the loss.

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


PRESETS: dict[str, dict[str, Any]] = {
    "standard": {},
    "fast": {  # a good score in the least time on a small machine
        "network": "small",
        "norm_obs": True,
        "total_timesteps": 2_000_000,
        "num_envs": 16,
        "num_steps": 64,
        "update_epochs": 3,
        "learning_rate": 6e-4,
        "gae_lambda": 0.9,
        "clip_coef": 0.2,
        "clip_vloss": False,
    },
}


# Environment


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


# shared: Atari environments
EMULATOR_DEFAULTS = {
    "repeat_action_probability": 0.25,  # sticky actions
    "full_action_space": False,
    "max_num_frames_per_episode": 108_000,
    "frameskip": 4,
    "noop_max": 30,
    "use_fire_reset": True,
}


def get_emulator_options(args: Args) -> dict[str, Any]:
    """Precedence: --env-kwargs, then the options registered for --env-id, then the defaults."""
    spec = gym.spec(args.env_id)
    registered = {name: value for name, value in spec.kwargs.items() if value is not None}
    if registered.get("frameskip") in (1, (2, 5)):  # ids that leave frame skipping to a wrapper
        del registered["frameskip"]
    options = EMULATOR_DEFAULTS | registered | args.env_kwargs
    if spec.max_episode_steps and "max_num_frames_per_episode" not in args.env_kwargs:
        options["max_num_frames_per_episode"] = spec.max_episode_steps * options["frameskip"]
    return options


def make_emulator(args: Args, num_envs: int, **options: Any) -> AtariVectorEnv:
    """Create ALE's vector environment, which yields stacks of 4 grayscale 84 x 84 frames."""
    return AtariVectorEnv(
        num_envs=num_envs,
        reward_clipping=False,  # episode statistics use the raw score
        autoreset_mode="SameStep",  # NextStep inserts a transition that ignores its action
        **get_emulator_options(args) | options,
    )


def get_thread_count(args: Args) -> int:
    """Torch's default is the number of physical cores in the process's affinity mask."""
    return torch.get_num_threads() if args.num_threads == "auto" else args.num_threads


class StepResult(NamedTuple):
    next_obs: Tensor  # [N, 84, 84, 4] before autoreset
    reward: Tensor  # [N] with --clip-rewards, its sign
    terminated: Tensor  # [N] game over or, with --episodic-life, life lost
    truncated: Tensor  # [N] time limit reached
    done: Tensor  # [N] the emulator was reset, which a lost life does not cause


class Envs:
    """N Atari games. `obs` [N, 84, 84, 4] holds the uint8 frames to act on."""

    def __init__(self, args: Args, num_envs: int) -> None:
        self.episodic_life, self.clip_rewards = args.episodic_life, args.clip_rewards
        # Oversubscribe the cores, so that none is idle while the slowest game steps.
        thread_count = min(num_envs, 2 * get_thread_count(args) - 1)
        self.emulator = make_emulator(args, num_envs, num_threads=thread_count)
        self.num_actions = int(self.emulator.single_action_space.n)  # type: ignore[attr-defined]

    def reset(self, seed: int, step: int = 0) -> None:
        frames, info = self.emulator.reset(seed=seed)
        self.obs, self.lives = torch.from_numpy(frames).movedim(1, -1), info["lives"]
        self.statistics = EpisodeStatistics(len(frames), step)

    def send(self, action: Tensor) -> None:
        """Start a step. The emulator runs on its own threads until `recv`."""
        self.emulator.send(action.numpy())

    def recv(self) -> StepResult:
        frames, raw_reward, game_over, timed_out, info = self.emulator.recv()
        done = game_over | timed_out
        life_lost = ~done & (info["lives"] < self.lives)
        terminated = game_over | life_lost if self.episodic_life else game_over
        truncated = timed_out & ~terminated
        reward = np.sign(raw_reward) if self.clip_rewards else raw_reward

        self.obs, self.lives = torch.from_numpy(frames).movedim(1, -1), info["lives"]
        self.statistics.record_step(raw_reward)
        next_obs = self.obs.clone() if done.any() else self.obs
        for index in done.nonzero()[0]:  # frames[index] already belongs to the next game
            next_obs[index] = torch.from_numpy(info["final_obs"][index]).movedim(0, -1)
            self.statistics.end_episode(index, truncated[index])
        arrays = reward.astype(np.float32), terminated, truncated, done
        return StepResult(next_obs, *map(torch.from_numpy, arrays))

    def step(self, action: Tensor) -> StepResult:
        self.send(action)
        return self.recv()

    def close(self) -> None:
        self.emulator.close()


# end shared


# Network


# shared: Atari layers
def convert_obs_to_nchw(obs: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert uint8 [B, 84, 84, 4] to [B, 4, 84, 84], in the faster channels-last memory format."""
    return obs.movedim(-1, 1).to(dtype, memory_format=torch.channels_last, copy=True)


def autocast_like(input: Tensor) -> torch.autocast:
    """Run layers in the dtype of `input`, while their parameters stay float32."""
    device_type = "cuda" if input.is_cuda else "cpu"
    return torch.autocast(device_type, torch.bfloat16, enabled=input.dtype == torch.bfloat16)


class PixelNormalizer(nn.Module):
    """Per-pixel running normalization, which removes the static background."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(1, 84, 84, 4))
        self.var = nn.Buffer(torch.full((1, 84, 84, 4), 255.0**2))
        self.count = nn.Buffer(torch.tensor(0))

    def update_statistics(self, obs: Tensor) -> None:
        """Merge the moments of uint8 `obs` [B, 84, 84, 4]. B must be the same in every call."""
        weight, pixels = 1 / self.count.add_(1), obs.to(self.mean.device).float()
        mean = pixels.mean(0)
        var = pixels.sub_(mean).square_().mean(0)
        self.var.lerp_(var + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalize `pixels` [B, 4, 84, 84] in place."""
        scale = (self.var + (self.var.mean() + 1)).rsqrt()  # finite where var is 0
        mean, scale = (convert_obs_to_nchw(tensor, pixels.dtype) for tensor in (self.mean, scale))
        return pixels.sub_(mean).mul_(scale)


class FoldedConv2d(nn.Conv2d):
    """A faster Conv2d(4, C, 8, stride=4): folds 4 pixels into the channels to fill SIMD lanes."""

    def __init__(self, out_channels: int) -> None:
        super().__init__(4, out_channels, 8, stride=4)

    def forward(self, input: Tensor) -> Tensor:
        def fold_width(image: Tensor) -> Tensor:  # [B, 4, H, W] -> [B, 16, H, W / 4]
            return image.movedim(1, -1).flatten(2).unflatten(2, (-1, 16)).movedim(-1, 1)

        return F.conv2d(fold_width(input), fold_width(self.weight), self.bias, stride=(4, 1))


# shared: init_layer
def init_layer(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights times `gain`, and zero biases."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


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


class Encoder(nn.Module):
    """Maps pixels [B, 4, 84, 84] to float32 features [B, out_features]."""

    def __init__(self, network: str) -> None:
        super().__init__()
        if network == "nature":  # Mnih et al. 2015
            convolutions = [FoldedConv2d(32), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
            linear = nn.Linear(64 * 7 * 7, 512)
        else:  # Mnih et al. 2013
            convolutions = [FoldedConv2d(16), nn.Conv2d(16, 32, 4, 2)]
            linear = nn.Linear(32 * 9 * 9, 256)
        self.layers = nn.Sequential()
        for convolution in convolutions:
            self.layers.extend([init_layer(convolution), nn.ReLU(inplace=True)])
        self.layers.extend([nn.Flatten(), init_layer(linear), nn.ReLU(inplace=True)])
        self.out_features = linear.out_features

    def forward(self, pixels: Tensor) -> Tensor:
        with autocast_like(pixels):
            return self.layers(pixels).float()


class Agent(nn.Module):
    """A categorical actor and a critic. The encoders run in `dtype`."""

    def __init__(
        self,
        num_actions: int,
        *,
        network: str = "nature",
        shared_trunk: bool = True,
        norm_obs: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.obs_scale = PixelNormalizer() if norm_obs else None
        self.trunk = Encoder(network)
        self.critic_trunk = None if shared_trunk else Encoder(network)
        # gain=0.01 makes the initial policy nearly uniform.
        self.actor = init_layer(nn.Linear(self.trunk.out_features, num_actions), gain=0.01)
        self.critic = init_layer(nn.Linear(self.trunk.out_features, 1), gain=1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Map uint8 `obs` [B, 84, 84, 4] to log-probabilities [B, A] and values [B]."""
        pixels = convert_obs_to_nchw(obs.to(next(self.parameters()).device), self.dtype)
        pixels = pixels.div_(255) if self.obs_scale is None else self.obs_scale(pixels)
        features = self.trunk(pixels)
        critic_features = features if self.critic_trunk is None else self.critic_trunk(pixels)
        return self.actor(features).log_softmax(-1), self.critic(critic_features).squeeze(-1)

    def sample_action(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return sampled actions [B], their log-probabilities [B] and the values [B]."""
        log_probs, value = self(obs)
        action = sample_categorical(log_probs)
        return action, gather_action_values(log_probs, action), value

    def get_eval_probs(self, obs: Tensor) -> Tensor:
        """The evaluation policy [B, A]. A greedy one can stall by never selecting FIRE."""
        return self(obs)[0].exp()

    @torch.no_grad()
    def act(self, obs: Tensor | np.ndarray) -> Tensor:
        """Sample actions [B] from the evaluation policy, on the CPU."""
        return torch.multinomial(
            self.get_eval_probs(torch.as_tensor(copy.copy(obs))).cpu(), 1
        ).squeeze(1)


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


class RolloutBuffer:
    """Preallocated storage [T, N, ...] for one rollout. Only `obs` is on `device`."""

    def __init__(self, num_steps: int, num_envs: int, device: torch.device | str = "cpu") -> None:
        shape = num_steps, num_envs
        self.obs = torch.zeros(*shape, 84, 84, 4, dtype=torch.uint8, device=device)
        self.action = torch.zeros(shape, dtype=torch.long)
        self.log_prob, self.reward, self.value, self.next_value = torch.zeros(4, *shape)
        self.terminated, self.truncated = torch.zeros(2, *shape, dtype=torch.bool)


class Batch(NamedTuple):
    obs: Tensor  # [B, 84, 84, 4]
    action: Tensor  # [B]
    log_prob: Tensor  # [B] under the rollout policy
    value: Tensor  # [B] under the rollout critic
    advantage: Tensor  # [B]
    value_target: Tensor  # [B]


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


# shared: learning rate schedule
def scale_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each parameter group's learning rate to `factor` times its initial one."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


# shared: malloc
def configure_malloc(options: dict[int, int]) -> None:
    """Make glibc reuse freed memory in all threads: page faults on large temporaries are slow."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (options | {-8: 1}).items():  # -8 is M_ARENA_MAX
            ctypes.CDLL(None).mallopt(option, value)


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


# shared: Atari device
def select_device(args: Args) -> torch.device:
    fastest = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(fastest if args.device == "auto" else args.device)


def select_dtype(args: Args) -> torch.dtype:
    if args.precision != "auto":
        return getattr(torch, args.precision)
    if select_device(args).type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
    return torch.bfloat16 if is_native else torch.float32


def cache_autocast_weights() -> torch.autocast:
    """Cast each weight once in this context: autocast's cache lasts until the outermost exits."""
    return torch.autocast("cpu", enabled=False)


def backpropagate(
    loss_function: Callable[[Batch], tuple[Tensor, dict[str, Tensor]]],
    batch: Batch,
    optimizer: torch.optim.Optimizer,
    thread_count: int,
) -> dict[str, Tensor]:
    """Set the gradients of the loss of `batch`, and return the other outputs, each as [B].

    On the CPU, each thread differentiates one shard of `batch`. The gradients are summed in a
    fixed order, so the result does not depend on thread scheduling.
    """
    size = len(batch.obs)
    shard_count = max(1, min(thread_count, size // 16, 8)) if batch.obs.is_cpu else 1
    first, *rest = map(Batch, *(tensor.tensor_split(shard_count) for tensor in batch))
    parameters = [parameter for parameter in get_parameters(optimizer) if parameter.requires_grad]

    def compute_shard_loss(shard: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, outputs = loss_function(shard)
        per_sample = {
            name: value.detach().expand(len(shard.obs)) for name, value in outputs.items()
        }
        return loss * (len(shard.obs) / size), per_sample

    def compute_shard_gradients(shard: Batch) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        loss, outputs = compute_shard_loss(shard)
        return torch.autograd.grad(loss, parameters, allow_unused=True), outputs

    optimizer.zero_grad()
    with ThreadPoolExecutor() as pool:
        results = pool.map(compute_shard_gradients, rest)
        loss, outputs = compute_shard_loss(first)
        loss.backward()
        for gradients, shard_outputs in results:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None and parameter.grad is not None:
                    parameter.grad += gradient
                elif gradient is not None:  # the first shard did not use this parameter
                    parameter.backward(gradient)
            outputs = {name: torch.cat([outputs[name], shard_outputs[name]]) for name in outputs}
    return outputs


# end shared


# Training


# shared: iteration
class IterationResult(NamedTuple):
    step: int  # total environment steps after this iteration
    metrics: dict[str, Any]  # a float or a scalar tensor for each TensorBoard tag
    episodes: list[Episode]  # those that ended in this iteration


# end shared


@limit_torch_threads()
def make_agent(args: Args, envs: Envs) -> Agent:
    return Agent(
        envs.num_actions,
        network=args.network,
        shared_trunk=args.shared_trunk,
        norm_obs=args.norm_obs,
        dtype=select_dtype(args),
    ).to(select_device(args))


@torch.no_grad()
def collect_rollout(
    agent: Agent, sample_action: Callable[..., Any], envs: Envs, buffer: RolloutBuffer
) -> None:
    """Fill `buffer`. It caches `log_prob` and `value`, to avoid a second forward pass."""
    with cache_autocast_weights():
        for t in range(len(buffer.obs)):
            obs = envs.obs.to(buffer.obs.device)
            buffer.action[t], log_prob, value = sample_action(obs)
            envs.send(buffer.action[t])
            buffer.obs[t], buffer.log_prob[t], buffer.value[t] = obs, log_prob, value
            next_obs, buffer.reward[t], buffer.terminated[t], truncated, _ = envs.recv()
            buffer.truncated[t] = truncated
            if truncated.any():
                buffer.next_value[t] = agent(next_obs)[1]
        last_value = agent(envs.obs)[1].cpu()

    # V(s') is the next step's V(s), except after truncation, where it was computed above.
    shifted_value = torch.cat([buffer.value[1:], last_value.unsqueeze(0)])
    buffer.next_value = torch.where(buffer.truncated, buffer.next_value, shifted_value)


def make_batch(buffer: RolloutBuffer, args: Args) -> Batch:
    transitions = (
        buffer.reward,
        buffer.value,
        buffer.next_value,
        buffer.terminated,
        buffer.truncated,
    )
    advantage = compute_gae(*transitions, gamma=args.gamma, gae_lambda=args.gae_lambda)
    value_target = buffer.value + advantage
    tensors = buffer.obs, buffer.action, buffer.log_prob, buffer.value, advantage, value_target
    return Batch(*(tensor.flatten(0, 1).to(buffer.obs.device) for tensor in tensors))


def evaluate_actions(agent: Agent, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the actions' log-probabilities [B], the mean entropy and the values [B]."""
    log_probs, value = agent(batch.obs)
    return gather_action_values(log_probs, batch.action), compute_entropy(log_probs).mean(), value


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


# end shared


class Trainer:
    """The training state and loop. `components` lists what a checkpoint saves and restores."""

    def __init__(self, args: Args) -> None:
        configure_malloc({-4: 0, -1: -1})  # M_MMAP_MAX, M_TRIM_THRESHOLD: never return memory
        torch.manual_seed(args.seed)
        self.args, self.thread_count, device = args, get_thread_count(args), select_device(args)
        self.envs = Envs(args, args.num_envs)
        self.agent = make_agent(args, self.envs)
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), args.learning_rate, eps=1e-5, fused=True
        )
        self.buffer = RolloutBuffer(args.num_steps, args.num_envs, device)
        self.components = {"agent": self.agent, "optimizer": self.optimizer}

        compile_function = torch.compile(dynamic=False, disable=not args.compile)
        self.compute_loss = compile_function(compute_loss)
        self.sample_action = compile_function(self.agent.sample_action)

    def run_iterations(self, start_step: int = 0) -> Generator[IterationResult]:
        """Algorithm 1 of the paper: collect a rollout, estimate advantages, and optimize."""
        args, agent, envs, buffer = self.args, self.agent, self.envs, self.buffer
        with limit_torch_threads():
            envs.reset(sample_env_seed(), start_step)
            for step in range(start_step, args.total_timesteps, args.batch_size):
                collect_rollout(agent, self.sample_action, envs, buffer)
                lr_factor, *coefs = make_schedule(args, step)
                # As tensors, the coefficients can change without torch.compile recompiling.
                schedule = Schedule(lr_factor, *torch.tensor(coefs, device=buffer.obs.device))
                metrics = self.update_agent(make_batch(buffer, args), schedule)
                if agent.obs_scale is not None:  # after the update, so that its first ratio is 1
                    subsample = buffer.obs[::8].flatten(0, 1)  # consecutive stacks are similar
                    agent.obs_scale.update_statistics(subsample)
                episodes = envs.statistics.pop_episodes()
                yield IterationResult(step + args.batch_size, metrics, episodes)

    def take_gradient_step(self, batch: Batch, schedule: Schedule) -> dict[str, Tensor]:
        scale_learning_rates(self.optimizer, schedule.lr_factor)
        batch = normalize_advantage(batch) if self.args.norm_adv else batch
        loss_function = functools.partial(
            self.compute_loss, self.agent, schedule=schedule, args=self.args
        )
        metrics = backpropagate(loss_function, batch, self.optimizer, self.thread_count)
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

import difflib
import hashlib
import itertools
import json
import os
import random
import re
import secrets
import shlex
import signal
import sys
import threading
import time
import traceback
import zipfile
from contextlib import ExitStack, closing, suppress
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

FORMAT_1_FLAGS: dict[str, Any] = {}  # flags that format 1 lacks, where it differs from the default
EVAL_METRICS: dict[str, Callable[[Agent, Args], float]] = {}  # logged with each evaluation


def migrate_components(state: dict[str, Any]) -> None:
    """This script's components are the same in format 1."""


# shared: PPO flag checks
def check_flag_combination(args: Args) -> None:
    if args.batch_size % args.num_minibatches or args.batch_size < 2 * args.num_minibatches:
        raise UsageError(
            f"--num-minibatches {args.num_minibatches} must divide --num-envs * --num-steps"
            f" ({args.batch_size}) into minibatches of at least 2 samples"
        )


# end shared


def check_memory(args: Args, envs: Envs) -> None:
    activation_bytes = 300_000 * args.batch_size // args.num_minibatches
    required_bytes = 84 * 84 * 4 * args.batch_size + activation_bytes
    check_available_memory(required_bytes, "--num-envs or --num-steps")


# shared: Atari run support
RECORDED_PACKAGES = ("torch", "gymnasium", "numpy", "ale-py")


def resolve_env_id(env_id: str) -> str:
    """Return the registered spelling of a game's id."""
    env_ids = {name.lower(): name for name, spec in gym.registry.items() if "game" in spec.kwargs}
    if (name := env_id.strip().lower().removeprefix("ale_py:")) not in env_ids:
        closest_id = env_ids[[*difflib.get_close_matches(name, env_ids, 1), "ale/breakout-v5"][0]]
        raise UsageError(
            f"--env-id {env_id} is not an Atari game; try {closest_id}. For other environments use"
            " ppo_cartpole.py (discrete actions) or ppo_pendulum.py (continuous actions)"
        )
    return env_ids[name]


def open_eval_envs(args: Args) -> Envs:
    return Envs(args, 1)


def check_env(args: Args, saved_args: Args | None) -> None:
    """Check the emulator's options, and that its actions are those of the saved run."""
    if gym.spec(args.env_id).additional_wrappers:
        raise UsageError(f"--env-id {args.env_id}: its additional_wrappers cannot be applied")
    for name, value in get_emulator_options(args).items():
        if name == "game" and name not in args.env_kwargs:
            continue
        if name not in EMULATOR_DEFAULTS:
            raise UsageError(f"unsupported option {name}: expected {', '.join(EMULATOR_DEFAULTS)}")
        kind = type(EMULATOR_DEFAULTS[name])
        low, high = int("frame" in name), 2**31 - 1 if kind is int else 1
        if type(value) not in (kind, int if kind is float else kind) or not low <= value <= high:
            raise UsageError(f"{name}={value!r}: expected {kind.__name__} from {low} to {high}")
    if not args.eval_only:
        check_memory(args, Envs(args, 1))
    elif saved_args and any(getattr(args, name) != getattr(saved_args, name) for name in ENV_FLAGS):
        actions, expected = (
            [action.name for action in make_emulator(each, 1).ale.get_action_set()]
            for each in (args, saved_args)
        )
        if actions != expected:
            raise UsageError(f"{args.env_id} has the actions {actions}: expected {expected}")


def format_run_description(args: Args) -> str:
    options = get_emulator_options(args)
    sticky = options.pop("repeat_action_probability")
    protocol = [f"sticky actions {sticky}" if sticky else "no sticky actions"]
    protocol += [f"{n}={v}" for n, v in options.items() if v != EMULATOR_DEFAULTS.get(n, v)]
    precision = str(select_dtype(args)).removeprefix("torch.")
    return f"{args.env_id} ({', '.join(protocol)}) on {select_device(args)} in {precision}"


def run_episodes(
    agent: Agent, args: Args, seeds: list[int], batch_size: int = 32
) -> tuple[list[Episode], list[Image.Image], float]:
    """Play a game for each seed, in batches. Also return the first one's video and frame rate."""
    episodes, first_actions = {}, []
    for batch in itertools.batched(enumerate(seeds), batch_size):
        games = {i: (Envs(args, 1), torch.Generator().manual_seed(seed)) for i, seed in batch}
        for index, (envs, _) in games.items():
            envs.reset(seeds[index])
        with cache_autocast_weights():
            while games:
                obs = torch.cat([envs.obs for envs, _ in games.values()])
                for index, probs in zip(games, agent.get_eval_probs(obs).cpu(), strict=True):
                    envs, generator = games[index]
                    envs.send(action := torch.multinomial(probs, 1, generator=generator))
                    first_actions += [action.numpy()] if index == 0 else []
                for index, (envs, _) in list(games.items()):
                    if envs.recv().done:
                        (episodes[index],) = games.pop(index)[0].statistics.episodes
    frames, fps = [], 60 / get_emulator_options(args)["frameskip"]
    if args.capture_video:  # the emulator cannot render, so replay the actions in an RGB one
        emulator = make_emulator(args, 1, grayscale=False, img_height=210, img_width=160)
        frames.append(Image.fromarray(emulator.reset(seed=seeds[0])[0][0, -1]))
        for recorded_action in first_actions[:-1][: int(180 * fps)]:
            frames.append(Image.fromarray(emulator.step(recorded_action)[0][0, -1]))
    return [episodes[index] for index in range(len(seeds))], frames, fps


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
