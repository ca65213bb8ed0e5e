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
"""Rainbow for Atari: deep Q-learning with six extensions. https://arxiv.org/abs/1710.02298

Act greedily on learned action values, store each transition in a replay buffer, and regress the
values of sampled transitions on bootstrapped targets. With all six extensions off, this is DQN.

    extension               where                              off
    double Q-learning       `compute_loss`                     --no-double
    dueling heads           `dueling`                          --no-dueling
    prioritized replay      `PrioritizedReplayBuffer.sample`   --no-prioritized
    distributional values   `project_distribution`             --no-distributional
    n-step returns          `n_step_return`                    --n-step 1
    noisy layers            `NoisyLinear`                      --no-noisy

    python rainbow_atari.py --env-id ALE/SpaceInvaders-v5 --run-dir runs/invaders   # train
    python rainbow_atari.py --run-dir runs/invaders                                 # resume
    python rainbow_atari.py --run-dir runs/invaders --eval-only --capture-video

`--preset fast` is tuned for short runs. The defaults are the settings of Hessel et al. 2018, with
these differences:

- The default id has sticky actions. Ids that end in -v4 do not, like the paper's games.
- Several environments step in parallel, under the same noise, still with an update every 4 steps.
- The gradient norm is clipped, as by Wang et al., but the encoder's gradient is not rescaled.
- Priorities come from the cross-entropy, which is the paper's KL loss plus the target's entropy.
- A transition can be sampled at once, with as many of its n rewards as have arrived.
- A truncated episode bootstraps from the value of its last state.
- Evaluation disables the noise, and takes a random action with probability 0.001.
- `--preset data-efficient` has --noisy-std 0.1, where the paper has 0.5.

Shapes: N environments, B batch size, A actions, Z atoms, n steps of a return. Start at `Trainer`.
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
    """Train Rainbow on an Atari game. One step is one action in one environment (4 frames)."""

    env_id: str = "ALE/SpaceInvaders-v5"  # Gymnasium id; -v5 and -v0 use sticky actions.
    preset: Literal["standard", "fast", "data-efficient"] = "standard"  # Default flag values.
    seed: Seed = 1  # Seed for weight initialization, environments and sampling.
    total_timesteps: PositiveInt = 50_000_000  # Length of the run and of the beta schedule.
    num_envs: EnvCount = 8  # Number of parallel environments; the replay ratio is unaffected.
    buffer_size: PositiveInt = 1_000_000  # Replay capacity in steps, at 7.1 kB each.
    learning_starts: PositiveInt = 20_000  # Steps before the first update.
    train_frequency: PositiveInt = 4  # Steps between updates.
    target_network_frequency: PositiveInt = 8000  # Steps between target network copies.
    batch_size: PositiveInt = 32  # Transitions per update.
    learning_rate: PositiveFraction = 6.25e-5  # Adam learning rate.
    max_grad_norm: PositiveFloat = 10  # Maximum L2 norm for gradient clipping.
    gamma: Fraction = 0.99  # Discount factor.
    network: Literal["nature", "small", "data-efficient"] = "nature"  # Architecture; see Agent.
    norm_obs: bool = False  # Normalize pixels by running mean and variance instead of by 255.
    layer_norm: bool = False  # Normalize the heads' hidden layers, which keeps their ReLUs active.

    double: bool = True  # Select the next action with the online network.
    dueling: bool = True  # Use separate heads for the state value and the advantages.
    prioritized: bool = True  # Sample transitions by the size of their error.
    prioritized_replay_alpha: Annotated[float, Range(0, 4)] = 0.5  # Priority exponent.
    prioritized_replay_beta: Fraction = 0.4  # Initial importance weight exponent; annealed to 1.
    distributional: bool = True  # Learn the return's distribution instead of its mean.
    n_atoms: Annotated[int, Range(2, 1000)] = 51  # Size of the distribution's support.
    v_min: Annotated[float, Range(-1e6, 1e6)] = -10  # Lowest atom.
    v_max: Annotated[float, Range(-1e6, 1e6)] = 10  # Highest atom.
    n_step: Annotated[int, Range(1, 1000)] = 3  # Rewards in each target before it bootstraps.
    noisy: bool = True  # Explore with parameter noise instead of epsilon-greedy actions.
    noisy_std: NonNegativeFloat = 0.5  # Initial noise scale (sigma_0).
    end_e: Fraction = 0.01  # Final epsilon, with --no-noisy. It starts at 1.
    exploration_steps: PositiveInt = 62_500  # Steps (of 4 frames) over which epsilon is annealed.
    eval_every: PositiveInt = 250_000  # Evaluation interval in steps. A final one always runs.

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


PRESETS: dict[str, dict[str, Any]] = {
    "standard": {},
    "fast": {  # a good score in the least time on a small machine
        "network": "small",
        "norm_obs": True,
        "layer_norm": True,
        "total_timesteps": 2_000_000,
        "num_envs": 32,
        "buffer_size": 300_000,
        "learning_starts": 10_000,
        "train_frequency": 32,
        "target_network_frequency": 4000,
        "batch_size": 64,
        "learning_rate": 5e-4,
        "n_step": 7,
        "noisy_std": 0.3,
    },
    "data-efficient": {  # van Hasselt et al. 2019, https://arxiv.org/abs/1906.05243
        "network": "data-efficient",
        "total_timesteps": 100_000,
        "num_envs": 4,
        "buffer_size": 110_000,  # nothing is overwritten
        "learning_starts": 1600,
        "train_frequency": 1,
        "target_network_frequency": 2000,
        "learning_rate": 1e-4,
        "n_step": 20,
        "noisy_std": 0.1,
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


# end shared


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear, faster for a small bfloat16 batch: the CPU does not repack a left operand."""
    if input.dtype == torch.float32 or not input.is_cpu:
        return F.linear(input, weight, bias)
    return torch.addmm(bias.unsqueeze(1), weight, input.T).T


class NoisyLinear(nn.Linear):
    """A linear layer with factorized Gaussian noise (Fortunato et al. 2018, eqs. 9 to 11).

    The weights are mu + sigma * outer(noise_out, noise_in), or mu if `noise` is None.
    """

    def __init__(self, in_features: int, out_features: int, *, std: float) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, std / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, std / math.sqrt(in_features)))

    def sample_noise(self) -> Tensor:
        normal = torch.randn(self.in_features + self.out_features, device=self.weight.device)
        return normal.abs().sqrt().copysign(normal)

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            return apply_linear(input, self.weight, self.bias)
        noise_in, noise_out = noise.split([self.in_features, self.out_features])
        if input.dtype == torch.float32:
            weight = self.weight.addcmul(self.weight_sigma, noise_out.outer(noise_in))
            return F.linear(input, weight, self.bias + self.bias_sigma * noise_out)
        # Equivalent, and faster in bfloat16: scale the activations instead of the weights.
        deviation = apply_linear(input * noise_in.to(input), self.weight_sigma, self.bias_sigma)
        return apply_linear(input, self.weight, self.bias) + deviation * noise_out.to(input)


class QHead(nn.Module):
    """A hidden layer and a float32 output layer. They are noisy unless `noisy_std` is None."""

    def __init__(
        self,
        in_features: int,
        hidden_size: int,
        out_features: int,
        noisy_std: float | None,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        linear = nn.Linear if noisy_std is None else functools.partial(NoisyLinear, std=noisy_std)
        self.hidden = linear(in_features, hidden_size)
        self.norm = (
            nn.LayerNorm(hidden_size, elementwise_affine=False) if layer_norm else nn.Identity()
        )
        self.output = linear(hidden_size, out_features)

    def forward(self, features: Tensor, noise: Sequence[Tensor]) -> Tensor:
        """`noise` has one tensor for each of the two layers, or is empty."""
        with autocast_like(features):
            hidden = self.hidden(features, *noise[:1])
        return self.output(self.norm(hidden.float()).relu(), *noise[1:])


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Combine state values [B, Z] and advantages [B, A, Z] (Wang et al. 2016, eq. 9)."""
    return value.unsqueeze(1) + advantage - advantage.mean(1, keepdim=True)


class Agent(nn.Module):
    """For each action, the logits of its return over `atoms` [Z]; or, without them, its Q-value."""

    def __init__(
        self,
        num_actions: int,
        *,
        atoms: Tensor | None = None,
        network: str = "nature",
        norm_obs: bool = False,
        layer_norm: bool = False,
        is_dueling: bool = True,
        noisy_std: float | None = 0.5,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.num_actions, self.dtype = num_actions, dtype
        self.obs_scale = PixelNormalizer() if norm_obs else None
        if network == "nature":  # Mnih et al. 2015
            convolutions = [FoldedConv2d(32), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
            sizes = 64 * 7 * 7, 512  # each head's input and hidden sizes
        elif network == "small":  # Mnih et al. 2013, with 128 hidden units in each head
            convolutions = [FoldedConv2d(16), nn.Conv2d(16, 32, 4, 2)]
            sizes = 32 * 9 * 9, 128
        else:  # van Hasselt et al. 2019
            convolutions = [nn.Conv2d(4, 32, 5, 5), nn.Conv2d(32, 64, 5, 5)]
            sizes = 64 * 3 * 3, 256
        self.trunk = nn.Sequential()
        for convolution in convolutions:
            self.trunk.extend([convolution, nn.ReLU(inplace=True)])
        self.trunk.append(nn.Flatten())

        self.atoms = None if atoms is None else nn.Buffer(atoms, persistent=False)
        num_atoms = 1 if atoms is None else len(atoms)
        self.action_stream = QHead(*sizes, num_actions * num_atoms, noisy_std, layer_norm)
        self.value_stream = QHead(*sizes, num_atoms, noisy_std, layer_norm) if is_dueling else None

    def sample_noise(self) -> list[Tensor]:
        """Return noise for each noisy layer: the action head's two, then the value head's."""
        return [layer.sample_noise() for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def forward(self, obs: Tensor, noise: Sequence[Tensor] = ()) -> Tensor:
        """Map uint8 `obs` [B, 84, 84, 4] to [B, A, Z]. Without `noise`, the weights are mu."""
        pixels = convert_obs_to_nchw(obs.to(next(self.parameters()).device), self.dtype)
        pixels = pixels.div_(255) if self.obs_scale is None else self.obs_scale(pixels)
        with autocast_like(pixels):
            features = self.trunk(pixels)
        output = self.action_stream(features, noise[:2]).unflatten(1, (self.num_actions, -1))
        if self.value_stream is None:
            return output
        return dueling(self.value_stream(features, noise[2:]), output)

    def compute_q_values(self, output: Tensor) -> Tensor:
        """Reduce the network's `output` [..., Z] to expected returns [...]."""
        return output.squeeze(-1) if self.atoms is None else output.softmax(-1) @ self.atoms

    @torch.no_grad()
    def sample_action(self, obs: Tensor, epsilon: Tensor | float) -> Tensor:
        """Return epsilon-greedy actions [B] under new noise."""
        greedy_action = self.compute_q_values(self(obs, self.sample_noise())).argmax(-1)
        random_action = torch.randint_like(greedy_action, self.num_actions)
        is_random = torch.rand(len(obs), device=greedy_action.device) < epsilon
        return torch.where(is_random, random_action, greedy_action)

    def get_eval_probs(self, obs: Tensor, epsilon: float = 0.001) -> Tensor:
        """The evaluation policy [B, A]. A greedy one can stall by never selecting FIRE."""
        is_greedy = F.one_hot(self.compute_q_values(self(obs)).argmax(-1), self.num_actions)
        return (1 - epsilon) * is_greedy + epsilon / self.num_actions

    @torch.no_grad()
    def act(self, obs: Tensor | np.ndarray) -> Tensor:
        """Sample actions [B] from the evaluation policy, on the CPU."""
        return torch.multinomial(
            self.get_eval_probs(torch.as_tensor(copy.copy(obs))).cpu(), 1
        ).squeeze(1)


# Equations


def project_distribution(
    next_probs: Tensor,  # [B, Z] the distribution of the return from the next state
    reward: Tensor,  # [B]
    discount: Tensor,  # [B]
    atoms: Tensor,  # [Z] evenly spaced
) -> Tensor:
    """The distribution [B, Z] of reward + discount * return (Bellemare et al. 2017, eq. 7).

    The mass of each shifted atom is split between its two neighbors by linear interpolation.
    """
    shifted_atoms = (reward[:, None] + discount[:, None] * atoms).clamp(atoms[0], atoms[-1])
    spacing = (atoms[-1] - atoms[0]) / (len(atoms) - 1)
    weight = (1 - (shifted_atoms[:, :, None] - atoms).abs() / spacing).clamp(min=0)  # [B, from, to]
    return (next_probs[:, :, None] * weight).sum(1)


def interpolate_linearly(start: float, end: float, progress: float) -> float:
    """Go from `start` to `end` as `progress` goes from 0 to 1, and stay at `end`."""
    return start + (end - start) * min(progress, 1)


# Buffer


def n_step_return(
    reward: np.ndarray,  # [B, n] of n consecutive steps
    terminated: np.ndarray,  # [B, n]
    has_step: np.ndarray,  # [B, n] false after truncation, and for steps not yet taken
    *,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the discounted reward, the bootstrap discount and the number of steps, each [B].

    Hessel et al. 2018, eq. 2, over those of the n steps that belong to the first one's episode.
    """
    is_after_terminal = terminated.cumsum(1) > terminated
    is_included = np.logical_and.accumulate(has_step & ~is_after_terminal, axis=1)
    length = is_included.sum(1)
    total = (reward * is_included * gamma ** np.arange(reward.shape[1])).sum(1)
    discount = gamma**length * ~(terminated & is_included).any(1)
    return total.astype(np.float32), discount.astype(np.float32), length


class SumTree:
    """A tree of priority sums with 32 children per node, so 4 levels hold a million leaves."""

    def __init__(self, size: int) -> None:
        self.levels: list[np.ndarray] = []  # leaves first; each is [parents, 32]
        while size > 1 or not self.levels:
            size = math.ceil(size / 32)
            self.levels.append(np.zeros((size, 32)))

    def get_total(self) -> float:
        return self.levels[-1].sum()

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self.levels[0].ravel()[index]

    def __setitem__(self, index: np.ndarray, value: np.ndarray | float) -> None:
        for level in self.levels:
            level.ravel()[index] = value
            index = index // 32
            value = level[index].sum(1)  # recomputed, so that rounding errors do not accumulate

    def find_prefix_sum_index(self, prefix_sum: np.ndarray) -> np.ndarray:
        """Return the first leaf whose cumulative priority exceeds `prefix_sum`; never one of 0."""
        index = np.zeros(len(prefix_sum), int)
        for level in reversed(self.levels):
            cumulative_sums = level[index].cumsum(1)
            prefix_sum = np.minimum(prefix_sum, np.nextafter(cumulative_sums[:, -1], 0))
            is_skipped = cumulative_sums <= prefix_sum[:, None]
            prefix_sum = prefix_sum - (cumulative_sums * is_skipped).max(1)
            index = 32 * index + is_skipped.sum(1)
        return index


class Batch(NamedTuple):
    """Transitions of up to n steps."""

    obs: Tensor  # [B, 84, 84, 4]
    action: Tensor  # [B]
    reward: Tensor  # [B] the discounted sum
    discount: Tensor  # [B] of the value of next_obs; 0 after a terminal state
    next_obs: Tensor  # [B, 84, 84, 4]
    weight: Tensor  # [B] importance weight


class PrioritizedReplayBuffer:
    """A ring buffer of single frames for each environment. Stacks are built when sampled.

    The rings are interleaved: index i is followed by i + N. An index holds the newest frame of a
    state and, once it exists, the transition from that state. A game's last frame and each ring's
    newest frame have no transition, so no n-step return reaches past them:

        frame            a0  a1  a2  a3  b0  b1      one ring; game a has ended, game b has not
        has_transition    1   1   1   0   1   0
    """

    def __init__(
        self, size: int, num_envs: int, *, n_step: int, gamma: float, alpha: float
    ) -> None:
        self.size, self.num_envs = size - size % num_envs, num_envs
        self.n_step, self.gamma, self.alpha = n_step, gamma, alpha
        self.frames = np.zeros((self.size, 84, 84), np.uint8)  # pages are allocated as it fills
        self.episode_step = np.zeros(self.size, np.int32)  # steps since the game began
        self.has_transition = np.zeros(self.size, bool)
        self.action = np.zeros(self.size, np.int64)
        self.reward = np.zeros(self.size, np.float32)
        self.terminated = np.zeros(self.size, bool)
        self.priorities = SumTree(self.size)  # 0 where an index cannot be sampled
        self.max_priority = np.ones(())
        self.write_indices = np.arange(num_envs) - num_envs  # each ring's newest, before wrapping

    def get_window_indices(self, indices: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return the indices [B, stop - start] at a range of time offsets from `indices` [B]."""
        return (indices[:, None] + np.arange(start, stop) * self.num_envs) % self.size

    def append_frames(self, env_mask: np.ndarray, obs: Tensor, episode_step: Any) -> None:
        """Store the newest frame of `obs` [N, 84, 84, 4] in the rings of `env_mask` [N]."""
        self.write_indices[env_mask] += self.num_envs
        indices = self.write_indices[env_mask] % self.size
        self.frames[indices] = obs.numpy()[env_mask, ..., -1]
        self.episode_step[indices], self.has_transition[indices] = episode_step, False
        # The stacks of the next 3 indices may have included the overwritten frame.
        self.priorities[self.get_window_indices(indices, 0, 4).ravel()] = 0

    def add_initial_frames(self, obs: Tensor, is_reset: Tensor) -> None:
        """Store the first frame of each environment where `is_reset` [N] is true."""
        if is_reset.any():
            if obs[is_reset, ..., :-1].any():
                raise ValueError("the frame stack after a reset must be zero-padded")
            self.append_frames(is_reset.numpy(), obs, episode_step=0)

    def add(self, action: Tensor, next_obs: Tensor, reward: Tensor, terminated: Tensor) -> None:
        """Store one transition of each environment, with the maximum priority."""
        indices = self.write_indices % self.size
        self.action[indices], self.reward[indices] = action.numpy(), reward.numpy()
        self.terminated[indices], self.has_transition[indices] = terminated.numpy(), True
        self.priorities[indices] = float(self.max_priority)
        self.append_frames(np.ones(self.num_envs, bool), next_obs, self.episode_step[indices] + 1)

    def get_frame_stacks(self, indices: np.ndarray) -> np.ndarray:
        """Rebuild the states [B, 84, 84, 4], with zeros before a game's first frame."""
        frames = self.frames[self.get_window_indices(indices, -3, 1)]
        frames[self.episode_step[indices, None] < [3, 2, 1, 0]] = 0
        return np.stack(list(frames.swapaxes(0, 1)), axis=-1)  # the fastest way to channels-last

    def get_batch(self, indices: np.ndarray, weight: np.ndarray) -> Batch:
        window = self.get_window_indices(indices, 0, self.n_step)
        steps = self.reward[window], self.terminated[window], self.has_transition[window]
        reward, discount, length = n_step_return(*steps, gamma=self.gamma)
        obs = self.get_frame_stacks(indices)
        next_obs = self.get_frame_stacks((indices + length * self.num_envs) % self.size)
        arrays = obs, self.action[indices], reward, discount, next_obs, weight
        return Batch(*map(torch.from_numpy, arrays))

    def sample(self, batch_size: int, *, beta: float) -> tuple[np.ndarray, Batch]:
        """Sample one index from each of B equal priority strata (Schaul et al. 2016, B.2.1)."""
        strata = np.arange(batch_size) + torch.rand(batch_size, dtype=torch.float64).numpy()
        prefix_sum = strata * self.priorities.get_total() / batch_size
        indices = self.priorities.find_prefix_sum_index(prefix_sum)
        weight = self.priorities[indices] ** -beta  # (size * P) ** -beta, up to a constant
        return indices, self.get_batch(indices, (weight / weight.max()).astype(np.float32))

    def update_priorities(self, indices: np.ndarray, error: Tensor) -> None:
        priority = error.cpu().double().numpy().clip(min=1e-6) ** self.alpha
        self.priorities[indices] = priority
        np.maximum(self.max_priority, priority.max(), out=self.max_priority)

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        """Return every array attribute by name, with the frames so far in chunks of 58 MB."""
        arrays = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        arrays |= {f"priorities.{i}": level for i, level in enumerate(self.priorities.levels)}
        starts = range(0, min(int(self.write_indices.max()) + 1, self.size), 8192)
        frames = arrays.pop("frames")
        return arrays | {f"frames.{i}": frames[s : s + 8192] for i, s in enumerate(starts)}

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in self.get_state_arrays().items()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        """Empty `saved` chunk by chunk, so that the frames are never in memory twice."""
        self.write_indices[:] = saved["write_indices"].numpy()
        for name, array in self.get_state_arrays().items():
            array[...] = saved.pop(name).numpy()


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
        atoms=torch.linspace(args.v_min, args.v_max, args.n_atoms) if args.distributional else None,
        network=args.network,
        norm_obs=args.norm_obs,
        layer_norm=args.layer_norm,
        is_dueling=args.dueling,
        noisy_std=args.noisy_std if args.noisy else None,
        dtype=select_dtype(args),
    ).to(select_device(args))


def compute_loss(
    agent: Agent, target_network: Agent, batch: Batch, noise: list[list[Tensor]], args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and each transition's error and metrics [B]. `noise` has a sample for each pass."""
    online_noise, target_noise, selection_noise = noise
    rows = torch.arange(len(batch.action), device=batch.action.device)
    with cache_autocast_weights():  # for the agent's two passes
        output = agent(batch.obs, online_noise)[rows, batch.action]  # [B, Z]
        with torch.no_grad():
            target_output = target_network(batch.next_obs, target_noise)  # [B, A, Z]
            # Double Q-learning: the agent selects the next action, and the target evaluates it.
            selection = agent(batch.next_obs, selection_noise) if args.double else target_output
            next_output = target_output[rows, agent.compute_q_values(selection).argmax(-1)]

    if agent.atoms is not None:
        next_probs = next_output.softmax(-1)
        target = project_distribution(next_probs, batch.reward, batch.discount, agent.atoms)
        error = losses = F.cross_entropy(output, target, reduction="none")
    else:
        target = batch.reward + batch.discount * next_output.squeeze(-1)
        losses = F.huber_loss(output.squeeze(-1), target, reduction="none")
        error = (output.squeeze(-1) - target).abs()  # the TD error (Schaul et al. 2016)
    weighted_losses = batch.weight * losses
    return weighted_losses.mean(), {
        "error": error,
        "losses/td_loss": weighted_losses,
        "losses/q_values": agent.compute_q_values(output.detach()),
    }


class Trainer:
    """The training state and loop. `components` lists what a checkpoint saves and restores."""

    def __init__(self, args: Args) -> None:
        # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD: return only large blocks, like a loaded buffer's.
        configure_malloc({-3: 32 << 20, -1: 512 << 20})
        torch.manual_seed(args.seed)
        self.args, self.device = args, select_device(args)
        self.thread_count = get_thread_count(args)
        self.envs = Envs(args, args.num_envs)
        self.agent = make_agent(args, self.envs)
        self.target_network = copy.deepcopy(self.agent).requires_grad_(False)
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), args.learning_rate, eps=1.5e-4, fused=True
        )
        alpha = args.prioritized_replay_alpha if args.prioritized else 0  # 0 samples uniformly
        self.buffer = PrioritizedReplayBuffer(
            args.buffer_size, args.num_envs, n_step=args.n_step, gamma=args.gamma, alpha=alpha
        )
        self.components: dict[str, Any] = {"agent": self.agent, "target": self.target_network}
        self.components |= {"optimizer": self.optimizer, "replay": self.buffer}

        compile_function = torch.compile(dynamic=False, disable=not args.compile)
        self.compute_loss = compile_function(compute_loss)
        self.sample_action = compile_function(self.agent.sample_action)

    def run_iterations(self, start_step: int = 0) -> Generator[IterationResult]:
        """DQN's loop (Mnih et al. 2015, algorithm 1), N environment steps at a time."""
        args, envs, buffer = self.args, self.envs, self.buffer
        with limit_torch_threads():
            if start_step == 0:  # the caller may have loaded weights into the agent
                self.update_target_network()
            envs.reset(sample_env_seed(), start_step)
            buffer.add_initial_frames(envs.obs, torch.ones(args.num_envs, dtype=torch.bool))
            for step in range(start_step, args.total_timesteps, args.num_envs):
                epsilon = interpolate_linearly(1.0, args.end_e, step / args.exploration_steps)
                epsilon = 0.0 if args.noisy else epsilon
                progress = step / args.total_timesteps
                beta = interpolate_linearly(args.prioritized_replay_beta, 1.0, progress)
                metrics: dict[str, Any] = {"charts/epsilon": epsilon, "charts/beta": beta}
                action = self.sample_action(envs.obs, torch.tensor(epsilon)).cpu()
                envs.send(action)  # the emulator runs during the updates
                # Every 8th iteration, because consecutive stacks are similar.
                if self.agent.obs_scale is not None and step % (8 * args.num_envs) == 0:
                    self.agent.obs_scale.update_statistics(envs.obs)

                for env_step in range(step + 1, step + args.num_envs + 1):
                    if env_step > args.learning_starts and env_step % args.train_frequency == 0:
                        indices, batch = buffer.sample(args.batch_size, beta=beta)
                        error, update_metrics = self.take_gradient_step(batch)
                        buffer.update_priorities(indices, error)
                        metrics |= update_metrics
                    if env_step % args.target_network_frequency == 0:
                        self.update_target_network()

                result = envs.recv()
                buffer.add(action, result.next_obs, result.reward, result.terminated)
                buffer.add_initial_frames(envs.obs, result.done)
                yield IterationResult(step + args.num_envs, metrics, envs.statistics.pop_episodes())

    def take_gradient_step(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each transition's error [B], which sets its priority, and the metrics."""
        batch = Batch(*(tensor.to(self.device, non_blocking=True) for tensor in batch))
        noise = [self.agent.sample_noise() for _ in range(3)]
        loss_function = functools.partial(
            self.compute_loss, self.agent, self.target_network, noise=noise, args=self.args
        )
        outputs = backpropagate(loss_function, batch, self.optimizer, self.thread_count)
        grad_norm = apply_gradients(self.optimizer, self.args.max_grad_norm)
        error = outputs.pop("error")
        metrics = {tag: values.mean() for tag, values in outputs.items()}
        return error, metrics | {"losses/grad_norm": grad_norm}

    def update_target_network(self) -> None:
        self.target_network.load_state_dict(self.agent.state_dict())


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


def compute_max_q(agent: Agent, args: Args) -> float:
    """The mean of max_a Q(s, a) over 250 fixed states of random play (Mnih et al. 2013, 5.1)."""
    envs, generator = Envs(args, 1), torch.Generator().manual_seed(0)
    envs.reset(0)
    actions = torch.randint(envs.num_actions, (1000, 1), generator=generator)
    obs = torch.cat([envs.step(action).next_obs for action in actions][::4])
    return float(agent.compute_q_values(agent(obs)).amax(-1).mean())


FORMAT_1_FLAGS: dict[str, Any] = {}  # flags that format 1 lacks, where it differs from the default
EVAL_METRICS = {"max_q": compute_max_q}  # logged with each evaluation


def migrate_components(state: dict[str, Any]) -> None:
    """Format 1 saved the atoms, and saved the replay buffer as a list."""
    for name in state.keys() & {"agent", "target"}:
        del state[name]["atoms"]
    if tensors := state.get("replay"):
        level_count = sum(tensor.ndim == 2 for tensor in tensors)
        names = ["write_indices", "max_priority", *(f"priorities.{i}" for i in range(level_count))]
        names += ["episode_step", "has_transition", "action", "reward", "terminated"]
        names += [f"frames.{i}" for i in range(len(tensors) - len(names))]
        state["replay"] = dict(zip(names, tensors, strict=True))


# shared: update count check
def check_update_count(args: Args) -> None:
    first_update_step = (args.learning_starts // args.train_frequency + 1) * args.train_frequency
    if args.total_timesteps < first_update_step:
        raise UsageError(
            f"--total-timesteps {args.total_timesteps} ends before the first update, at step"
            f" {first_update_step}; raise it, or lower --learning-starts or --train-frequency"
        )


# end shared


def check_flag_combination(args: Args) -> None:
    if args.buffer_size < (min_size := args.num_envs * (args.n_step + 16)):
        raise UsageError(f"--buffer-size must be at least {min_size} for --num-envs and --n-step")
    if args.learning_starts < args.num_envs:
        raise UsageError(f"--learning-starts must be at least --num-envs ({args.num_envs})")
    if args.v_min >= args.v_max:
        raise UsageError(f"--v-min {args.v_min} must be less than --v-max {args.v_max}")
    check_update_count(args)


def check_memory(args: Args, envs: Envs) -> None:
    sample_bytes = 400_000 + 20 * args.n_atoms * (args.n_atoms + envs.num_actions)
    required_bytes = 7100 * args.buffer_size + sample_bytes * args.batch_size
    check_available_memory(required_bytes, "--buffer-size or --batch-size")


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
