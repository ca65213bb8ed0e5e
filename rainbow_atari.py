# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = ["ale-py>=0.12.1", "filelock>=3.32.7", "gymnasium>=1.4", "numpy>=2.5.5",
#     "pillow>=13.1", "psutil>=7.2.2", "pydantic>=2.14.4", "tensorboard>=2.22", "torch>=2.16",
#     "tqdm>=4.70.2", "tyro>=1.0.17"]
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

`--preset fast` is tuned for short runs, and has --no-noisy. The defaults are the settings of Hessel
et al. 2018, with these differences:

- The default id has sticky actions. Ids that end in -v4 do not, like the paper's games.
- A new game starts with FIRE. Noise starts at sigma_0 = 0.5, as in the paper; DQN Zoo has 0.1.
- Several environments step in parallel, under the same noise, still with an update every 4 steps.
- The gradient norm is clipped, as by Wang et al., but the encoder's gradient is not rescaled.
- Priorities come from the cross-entropy, which is the paper's KL loss plus the target's entropy.
- A transition can be sampled before all its n rewards have arrived.
- A truncated episode bootstraps from the value of its last state.
- Evaluation disables the noise, and takes a random action with probability 0.001.
- `--preset data-efficient` has --noisy-std 0.1, where van Hasselt et al. have 0.5.

Shapes: N environments, B batch size, A actions, Z atoms, n steps of a return.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator
from pydantic.dataclasses import dataclass
from pydantic_core import ArgsKwargs
from torch import Tensor, nn
from torch.nn import functional as F

PositiveInt = Annotated[int, Field(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**12)]
EnvCount = Annotated[int, Field(ge=1, le=4096)]
ThreadCount = Annotated[int, Field(ge=1, le=1024)] | Literal["auto"]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Directory = Annotated[Path, AfterValidator(Path.expanduser)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    """Train Rainbow on an Atari game. One step is one action in one environment (4 frames)."""

    env_id: str = "ALE/SpaceInvaders-v5"  # Gymnasium id; -v5 and -v0 use sticky actions.
    preset: Literal["standard", "fast", "data-efficient"] = "standard"  # Default flag values.
    seed: NonNegativeInt = 1  # Seed for weight initialization, environments and sampling.
    total_timesteps: PositiveInt = 50_000_000  # Length of the run and of its schedules.
    num_envs: EnvCount = 8  # Number of parallel environments; the replay ratio is unaffected.
    buffer_size: PositiveInt = 1_000_000  # Replay capacity in steps, at 7.1 kB each.
    learning_starts: PositiveInt = 20_000  # Steps before the first update.
    train_frequency: PositiveInt = 4  # Steps between updates.
    target_network_frequency: PositiveInt = 8000  # Steps between target network copies.
    batch_size: PositiveInt = 32  # Transitions per update.
    learning_rate: PositiveFraction = 6.25e-5  # Adam learning rate.
    anneal_lr: bool = False  # Anneal --learning-rate linearly to 0.
    max_grad_norm: PositiveFloat = 10  # Maximum L2 norm for gradient clipping.
    gamma: Fraction = 0.99  # Discount factor.
    network: Literal["nature", "small", "data-efficient"] = "nature"  # Architecture; see Agent.
    norm_obs: bool = False  # Normalize pixels by running mean and variance instead of by 255.
    layer_norm: bool = False  # Normalize the heads' hidden layers, which keeps their ReLUs active.

    double: bool = True  # Select the next action with the online network.
    dueling: bool = True  # Use separate heads for the state value and the advantages.
    prioritized: bool = True  # Sample transitions by the size of their error.
    prioritized_replay_alpha: Annotated[float, Field(ge=0, le=4)] = 0.5  # Priority exponent.
    prioritized_replay_beta: Fraction = 0.4  # Initial importance weight exponent; annealed to 1.
    distributional: bool = True  # Learn the return's distribution instead of its mean.
    n_atoms: Annotated[int, Field(ge=2, le=1000)] = 51  # Size of the distribution's support.
    v_min: Annotated[float, Field(ge=-1e6, le=1e6)] = -10  # Lowest atom.
    v_max: Annotated[float, Field(ge=-1e6, le=1e6)] = 10  # Highest atom.
    n_step: Annotated[int, Field(ge=1, le=1000)] = 3  # Rewards in each target before it bootstraps.
    noisy: bool = True  # Explore with parameter noise instead of epsilon-greedy actions.
    noisy_std: NonNegativeFloat = 0.5  # Initial noise scale (sigma_0).
    end_e: Fraction = 0.01  # Final epsilon, with --no-noisy. It starts at 1.
    exploration_steps: PositiveInt = 62_500  # Steps (of 4 frames) over which epsilon is annealed.
    eval_every: PositiveInt = 250_000  # Evaluation interval in steps. A final one always runs.

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON; see EMULATOR_DEFAULTS.
    episodic_life: bool = True  # Treat a lost life as terminal in the learning targets.
    clip_rewards: bool = True  # Learn from the sign of the reward. Logs have the raw score.
    device: str = "auto"  # cpu, cuda or cuda:N; auto selects cuda if available.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is bfloat16 where native.
    compile: bool = False  # Apply torch.compile to acting and to the loss.
    num_threads: ThreadCount = "auto"  # CPU cores to use; auto is all that the process may use.

    run_dir: Directory | None = None  # Where to write (default: new, in runs/), or a run to resume.
    init_from: Directory | None = None  # Run directory whose agent a new run starts from.
    stop_at: PositiveInt | None = None  # Evaluate and exit once this step is reached.
    eval_only: bool = False  # Evaluate the agent in --run-dir without training.
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # Per evaluation; 0 disables it.
    capture_video: bool = False  # Record each evaluation's first episode to videos/step-N.gif.
    log_every: PositiveInt = 1000  # TensorBoard logging interval in steps.
    save_every: NonNegativeFloat = 60  # Minimum checkpoint interval in seconds.

    @model_validator(mode="before")
    @classmethod
    def apply_preset(cls, arguments: ArgsKwargs) -> ArgsKwargs:
        flags = arguments.kwargs or {}
        return ArgsKwargs(arguments.args, PRESETS.get(flags.get("preset", ""), {}) | flags)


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
        "anneal_lr": True,
        "noisy": False,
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


# Algorithm


class Trainer:
    """The training state and loop. `components` lists what a checkpoint saves and restores."""

    def __init__(self, args: Args) -> None:
        check_flag_combination(args)
        torch.manual_seed(args.seed)
        self.args, self.device = args, select_device(args)
        self.envs = Envs(args, args.num_envs)
        self.agent = make_agent(args, self.envs)
        self.target_network = copy.deepcopy(self.agent).requires_grad_(False)
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), args.learning_rate, eps=1.5e-4, fused=True
        )
        alpha = args.prioritized_replay_alpha if args.prioritized else 0  # P is error ** alpha
        self.buffer = PrioritizedReplayBuffer(
            args.buffer_size, args.num_envs, n_step=args.n_step, gamma=args.gamma, alpha=alpha
        )
        self.components: dict[str, Any] = {"agent": self.agent, "target": self.target_network}
        self.components |= {"optimizer": self.optimizer, "replay": self.buffer}

        compile_function = torch.compile(dynamic=False, disable=not args.compile)
        self.compiled_sample_action = compile_function(self.agent.sample_action)
        self.compiled_loss = compile_function(compute_loss)

    def run_iterations(self, start_step: int = 0) -> Generator[IterationResult]:
        """DQN's loop (Mnih et al. 2015, algorithm 1), N environment steps at a time."""
        args, envs, buffer = self.args, self.envs, self.buffer
        with limit_torch_threads(1):  # the emulator and the encoder have their own threads
            if start_step == 0:  # the caller may have loaded weights into the agent
                self.update_target_network()
            envs.reset(sample_env_seed(), start_step)
            buffer.add_initial_frames(
                envs.obs, is_reset=torch.ones(args.num_envs, dtype=torch.bool)
            )
            for step in range(start_step, args.total_timesteps, args.num_envs):
                epsilon = interpolate_linearly(1.0, args.end_e, step / args.exploration_steps)
                epsilon = 0.0 if args.noisy else epsilon
                progress = step / args.total_timesteps
                beta = interpolate_linearly(args.prioritized_replay_beta, 1.0, progress)
                lr_factor = 1 - progress if args.anneal_lr else 1
                for group in self.optimizer.param_groups:  # each stores its own initial rate
                    group["lr"] = lr_factor * group.setdefault("initial_lr", group["lr"])
                metrics: dict[str, Any] = {"charts/epsilon": epsilon, "charts/beta": beta}
                metrics["charts/learning_rate"] = args.learning_rate * lr_factor

                action = self.compiled_sample_action(envs.obs, torch.tensor(epsilon)).cpu()
                envs.send(action)  # the emulator runs during the updates, until `recv`
                # Update pixel statistics in every 8th iteration, as consecutive frames are similar.
                if self.agent.obs_scale is not None and step % (8 * args.num_envs) == 0:
                    self.agent.obs_scale.update_statistics(envs.obs)

                for env_step in range(step + 1, step + args.num_envs + 1):
                    if env_step > args.learning_starts and env_step % args.train_frequency == 0:
                        indices, batch = buffer.sample(args.batch_size, beta=beta)
                        error, update_metrics = self.update_agent(batch)
                        buffer.update_priorities(indices, error)
                        metrics |= update_metrics
                    if env_step % args.target_network_frequency == 0:
                        self.update_target_network()

                # `terminated` includes a lost life. `done` means that `envs.obs` is a new game.
                next_obs, reward, terminated, _truncated, done = envs.recv()
                buffer.add(action, next_obs, reward, terminated)
                buffer.add_initial_frames(envs.obs, is_reset=done)
                yield IterationResult(step + args.num_envs, metrics, envs.pop_episodes())

    def update_agent(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Take one gradient step. Return each transition's error [B], and the metrics to log."""
        args = self.args
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        batch = Batch._make(tensor.to(self.device, non_blocking=True) for tensor in batch)
        with cache_autocast_weights():  # a bfloat16 optimization; the loss does not need it
            loss, error, metrics = self.compiled_loss(
                self.agent, self.target_network, batch, atoms=self.agent.atoms, double=args.double
            )
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
        self.optimizer.step()
        return error, metrics | {"losses/grad_norm": grad_norm}

    def update_target_network(self) -> None:
        self.target_network.load_state_dict(self.agent.state_dict())


def compute_loss(
    online_network: nn.Module,  # maps observations to logits [B, A, Z], with new noise in each call
    target_network: nn.Module,
    batch: Batch,
    *,
    atoms: Tensor | None,  # [Z] the support of the returns; None if the outputs are Q-values
    double: bool,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the loss, the errors [B] that set priorities, and the metrics to log."""
    rows = torch.arange(len(batch.action), device=batch.action.device)
    output = online_network(batch.obs)[rows, batch.action]  # [B, Z]
    with torch.no_grad():
        target_output = target_network(batch.next_obs)  # [B, A, Z]
        # Double Q-learning: the online network selects the next action; the target evaluates it.
        selection_output = online_network(batch.next_obs) if double else target_output
        next_action = compute_q_values(selection_output, atoms).argmax(-1)
        next_output = target_output[rows, next_action]  # [B, Z]

    if atoms is not None:
        target = project_distribution(next_output.softmax(-1), batch.reward, batch.discount, atoms)
        error = losses = F.cross_entropy(output, target, reduction="none")
    else:
        target = batch.reward + batch.discount * next_output.squeeze(-1)
        losses = F.huber_loss(output.squeeze(-1), target, reduction="none")
        error = (output.squeeze(-1) - target).abs()  # the TD error (Schaul et al. 2016)
    loss = (batch.weight * losses).mean()
    mean_q_value = compute_q_values(output.detach(), atoms).mean()
    return loss, error.detach(), {"losses/td_loss": loss.detach(), "losses/q_values": mean_q_value}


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
        # Threads slow the smaller encoders down.
        thread_count=get_thread_count(args) if args.network == "nature" else 1,
    ).to(select_device(args))


def check_flag_combination(args: Args) -> None:
    min_size = args.num_envs * (args.n_step + 16)  # a return and two frame stacks, with a margin
    if args.buffer_size < min_size:
        raise UsageError(f"--buffer-size must be at least {min_size} for --num-envs and --n-step")
    if args.learning_starts < args.num_envs:
        raise UsageError(f"--learning-starts must be at least --num-envs ({args.num_envs})")
    if args.v_min >= args.v_max:
        raise UsageError(f"--v-min {args.v_min} must be less than --v-max {args.v_max}")


class IterationResult(NamedTuple):
    step: int  # total environment steps after this iteration
    metrics: dict[str, Any]  # a float or a scalar tensor for each TensorBoard tag
    episodes: list[Episode]  # those that ended in this iteration


class UsageError(Exception):
    """An invalid flag, environment or input file (exit status 2)."""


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
    distance = (shifted_atoms[:, :, None] - atoms).abs() / spacing  # [B, from, to]
    return (next_probs[:, :, None] * (1 - distance).clamp(min=0)).sum(1)


def interpolate_linearly(start: float, end: float, progress: float) -> float:
    """Go from `start` to `end` as `progress` goes from 0 to 1, and stay at `end`."""
    return start + (end - start) * min(progress, 1)


# Buffer


class Batch(NamedTuple):
    """Transitions of up to n steps."""

    obs: Tensor  # [B, *frame_shape, stack_size]
    action: Tensor  # [B]
    reward: Tensor  # [B] the sum of up to n discounted rewards; see n_step_return
    discount: Tensor  # [B] gamma ** (the number of rewards), or 0 after a terminal state
    next_obs: Tensor  # the state that follows those rewards
    weight: Tensor  # [B] importance weight, which corrects for prioritized sampling


def n_step_return(
    reward: np.ndarray,  # [B, n] of n consecutive steps
    terminated: np.ndarray,  # [B, n]
    has_transition: np.ndarray,  # [B, n] false after truncation, and for steps not yet taken
    *,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the discounted reward, the bootstrap discount and the number of steps, each [B].

    Hessel et al. 2018, eq. 2, over those of the n steps that belong to the first one's episode.
    With --episodic-life, an episode here is one life of a game.
    """
    follows_terminal = np.zeros_like(terminated)
    follows_terminal[:, 1:] = terminated[:, :-1]
    # A step is included if neither it nor an earlier one is missing or in the next episode.
    is_included = np.logical_and.accumulate(has_transition & ~follows_terminal, axis=1)
    length = is_included.sum(1)
    total = (reward * is_included * gamma ** np.arange(reward.shape[1])).sum(1)
    discount = gamma**length * ~(terminated & is_included).any(1)
    return total.astype(np.float32), discount.astype(np.float32), length


class PrioritizedReplayBuffer:
    """A ring buffer of single frames for each environment. Stacks are built when sampled.

    The rings are interleaved: an environment's next frame is at index i + N. An index holds the
    newest frame of a state and, once it exists, the transition from that state. A game's last frame
    and each ring's newest frame have no transition, so no n-step return reaches past them:

        frame            a0  a1  a2  a3  b0  b1      one ring; game a has ended, game b has not
        has_transition    1   1   1   0   1   0
    """

    def __init__(
        self,
        size: int,
        num_envs: int,
        *,
        n_step: int,
        gamma: float,
        alpha: float,  # the priority exponent
        frame_shape: tuple[int, ...] = (84, 84),
        stack_size: int = 4,  # an observation is [*frame_shape, stack_size], oldest frame first
        dtype: Any = np.uint8,
    ) -> None:
        self.size, self.num_envs, self.stack_size = size - size % num_envs, num_envs, stack_size
        self.n_step, self.gamma, self.alpha = n_step, gamma, alpha
        self.frames = np.zeros((self.size, *frame_shape), dtype)  # pages are allocated as it fills
        self.episode_step = np.zeros(self.size, np.int32)  # steps since the game began
        self.has_transition = np.zeros(self.size, bool)
        self.action = np.zeros(self.size, np.int64)
        self.reward = np.zeros(self.size, np.float32)
        self.terminated = np.zeros(self.size, bool)
        self.priorities = SumTree(self.size)  # 0 where an index cannot be sampled
        self.max_priority = np.ones(())
        self.write_indices = np.arange(num_envs) - num_envs  # each ring's newest, before wrapping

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

    def get_window_indices(self, indices: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return the indices [B, stop - start] at a range of time offsets from `indices` [B]."""
        return (indices[:, None] + np.arange(start, stop) * self.num_envs) % self.size

    def append_frames(self, env_mask: np.ndarray, obs: Tensor, episode_step: Any) -> None:
        """Store the newest frame of `obs` [N, ...] in the rings of `env_mask` [N]."""
        self.write_indices[env_mask] += self.num_envs
        indices = self.write_indices[env_mask] % self.size
        self.frames[indices] = obs.numpy()[env_mask, ..., -1]
        self.episode_step[indices], self.has_transition[indices] = episode_step, False
        # The stacks of the following indices may have included the overwritten frame.
        self.priorities[self.get_window_indices(indices, 0, self.stack_size).ravel()] = 0

    def get_frame_stacks(self, indices: np.ndarray) -> Tensor:
        """Rebuild the observations at `indices` [B], with zeros before a game's first frame."""
        frames = self.frames[self.get_window_indices(indices, 1 - self.stack_size, 1)]
        frame_ages = np.arange(self.stack_size)[::-1]
        frames[self.episode_step[indices, None] < frame_ages] = 0
        stacks = np.stack(list(frames.swapaxes(0, 1)), axis=-1)  # faster than a transposed copy
        return torch.from_numpy(stacks)

    def get_batch(self, indices: np.ndarray, weight: np.ndarray) -> Batch:
        window = self.get_window_indices(indices, 0, self.n_step)
        has_transition = self.has_transition[window]
        reward, discount, length = n_step_return(
            self.reward[window], self.terminated[window], has_transition, gamma=self.gamma
        )
        return Batch(
            obs=self.get_frame_stacks(indices),
            action=torch.from_numpy(self.action[indices]),
            reward=torch.from_numpy(reward),
            discount=torch.from_numpy(discount),
            next_obs=self.get_frame_stacks((indices + length * self.num_envs) % self.size),
            weight=torch.from_numpy(weight),
        )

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


# Network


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
        thread_count: int = 1,
    ) -> None:
        super().__init__()
        self.num_actions, self.dtype = num_actions, dtype
        self.obs_scale = PixelNormalizer() if norm_obs else None
        if network == "nature":  # Mnih et al. 2015
            convolutions = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
            feature_size, hidden_size = 64 * 7 * 7, 512
        elif network == "small":  # Mnih et al. 2013, with 128 hidden units in each head
            convolutions = [nn.Conv2d(4, 16, 8, 4), nn.Conv2d(16, 32, 4, 2)]
            feature_size, hidden_size = 32 * 9 * 9, 128
        else:  # van Hasselt et al. 2019
            convolutions = [nn.Conv2d(4, 32, 5, 5), nn.Conv2d(32, 64, 5, 5)]
            feature_size, hidden_size = 64 * 3 * 3, 256
        self.trunk = ParallelSequential()
        self.trunk.thread_count = thread_count
        for convolution in convolutions:
            self.trunk.extend([convolution, nn.ReLU(inplace=True)])
        self.trunk.append(nn.Flatten())

        self.atoms = None if atoms is None else nn.Buffer(atoms, persistent=False)
        num_atoms = 1 if atoms is None else len(atoms)
        make_head = partial(QHead, feature_size, hidden_size, std=noisy_std, layer_norm=layer_norm)
        self.action_stream = make_head(num_actions * num_atoms)
        self.value_stream = make_head(num_atoms) if is_dueling else None

    def forward(self, obs: Tensor) -> Tensor:
        """Map uint8 `obs` [B, 84, 84, 4] to [B, A, Z]. Training mode draws new noise."""
        obs = obs.to(next(self.parameters()).device, non_blocking=obs.is_cpu)
        pixels = convert_obs_to_nchw(obs, self.dtype)
        pixels = pixels.div_(255) if self.obs_scale is None else self.obs_scale(pixels)
        features = self.trunk(pixels)
        output = self.action_stream(features).unflatten(1, (self.num_actions, -1))
        return output if self.value_stream is None else dueling(self.value_stream(features), output)

    @torch.no_grad()
    def sample_action(self, obs: Tensor, epsilon: Tensor | float) -> Tensor:
        """Return epsilon-greedy actions [B]."""
        greedy_action = compute_q_values(self(obs), self.atoms).argmax(-1)
        random_action = torch.randint_like(greedy_action, self.num_actions)
        is_random = torch.rand(len(obs), device=greedy_action.device) < epsilon
        return torch.where(is_random, random_action, greedy_action)

    def get_eval_probs(self, obs: Tensor, epsilon: float = 0.001) -> Tensor:
        """The evaluation policy [B, A]. A greedy one can stall by never selecting FIRE."""
        with eval_mode(self):
            greedy_action = compute_q_values(self(obs), self.atoms).argmax(-1)
        is_greedy = F.one_hot(greedy_action, self.num_actions)
        return (1 - epsilon) * is_greedy + epsilon / self.num_actions

    @torch.no_grad()
    def act(self, obs: Tensor | np.ndarray) -> Tensor:
        """Sample actions [B] from the evaluation policy, on the CPU."""
        probs = self.get_eval_probs(convert_to_tensor(obs))
        return torch.multinomial(probs.cpu(), 1).squeeze(1)


def compute_q_values(output: Tensor, atoms: Tensor | None) -> Tensor:
    """Reduce a network's `output` [..., Z] to expected returns [...]."""
    return output.squeeze(-1) if atoms is None else output.softmax(-1) @ atoms


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Combine state values [B, Z] and advantages [B, A, Z] (Wang et al. 2016, eq. 9)."""
    return value.unsqueeze(1) + advantage - advantage.mean(1, keepdim=True)


class QHead(nn.Module):
    """A hidden layer and a float32 output layer. They are noisy unless `std` is None."""

    def __init__(
        self, in_size: int, hidden_size: int, out_size: int, *, std: float | None, layer_norm: bool
    ) -> None:
        super().__init__()
        linear = nn.Linear if std is None else partial(NoisyLinear, std=std)
        norm = nn.LayerNorm(hidden_size, elementwise_affine=False)
        self.hidden = linear(in_size, hidden_size)
        self.norm = norm if layer_norm else nn.Identity()
        self.output = linear(hidden_size, out_size)

    def forward(self, features: Tensor) -> Tensor:
        with autocast_like(features):
            hidden = self.hidden(features)
        return self.output(self.norm(hidden.float()).relu())


class NoisyLinear(nn.Linear):
    """A linear layer with factorized Gaussian noise (Fortunato et al. 2018, eqs. 9 to 11).

    The weights are mu + sigma * outer(noise_out, noise_in) in training mode, and otherwise mu.
    """

    def __init__(self, in_features: int, out_features: int, *, std: float) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, std / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, std / math.sqrt(in_features)))

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return F.linear(input, self.weight, self.bias)
        normal = torch.randn(self.in_features + self.out_features, device=input.device)
        noise = normal.abs().sqrt().copysign(normal)
        noise_in, noise_out = noise.split([self.in_features, self.out_features])
        if input.dtype == torch.float32:
            weight = self.weight.addcmul(self.weight_sigma, noise_out.outer(noise_in))
            return F.linear(input, weight, self.bias + self.bias_sigma * noise_out)
        # Equivalent, and faster in bfloat16: scale the activations instead of the weights.
        deviation = F.linear(input * noise_in.to(input), self.weight_sigma, self.bias_sigma)
        return F.linear(input, self.weight, self.bias) + deviation * noise_out.to(input)


class PixelNormalizer(nn.Module):
    """Per-pixel running normalization, which removes the static background."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(1, 84, 84, 4))
        self.var = nn.Buffer(torch.full((1, 84, 84, 4), 255.0**2))
        self.count = nn.Buffer(torch.tensor(0))  # of batches

    def update_statistics(self, obs: Tensor) -> None:
        """Merge the moments of uint8 `obs` [B, 84, 84, 4]. B must be the same in every call."""
        self.count.add_(1)
        batch_weight, pixels = 1 / self.count, obs.to(self.mean.device).float()
        mean = pixels.mean(0)
        var = pixels.sub_(mean).square_().mean(0)
        self.var.lerp_(var + (1 - batch_weight) * (mean - self.mean).square(), batch_weight)
        self.mean.lerp_(mean, batch_weight)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalize `pixels` [B, 4, 84, 84] in place."""
        variance_floor = self.var.mean() + 1  # keeps a rarely changing pixel from dominating
        scale = convert_obs_to_nchw((self.var + variance_floor).rsqrt(), pixels.dtype)
        return pixels.sub_(convert_obs_to_nchw(self.mean, pixels.dtype)).mul_(scale)


def convert_obs_to_nchw(obs: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert [B, 84, 84, 4] to [B, 4, 84, 84], in the faster channels-last memory format."""
    return obs.movedim(-1, 1).to(dtype, memory_format=torch.channels_last, copy=True)


def autocast_like(input: Tensor) -> torch.autocast:
    """Run layers in the dtype of `input`, while their parameters stay float32."""
    device_type = "cuda" if input.is_cuda else "cpu"
    return torch.autocast(device_type, torch.bfloat16, enabled=input.dtype == torch.bfloat16)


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


def convert_to_tensor(values: Any) -> Tensor:
    """An array is copied, because torch rejects negative strides, such as np.flip gives."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


class ParallelSequential(nn.Sequential):
    """Splits a batch among `thread_count` CPU threads, inside an ordinary `loss.backward()`.

    Unlike torch's own threads, these meet once per pass, so a busy core does not stall them. With
    a type of layer that is not listed, such as BatchNorm or dropout, the batch stays whole.
    """

    SHARDABLE_TYPES = (nn.Conv2d, nn.Linear, nn.ReLU, nn.LayerNorm, nn.Flatten)
    thread_count = 1

    def forward(self, input: Tensor) -> Tensor:
        is_shardable = all(type(layer) in self.SHARDABLE_TYPES for layer in self)
        if self.training and is_shardable and input.is_cpu and not input.requires_grad:
            shard_count = min(self.thread_count, len(input) // 16, 8)
            if shard_count > 1:
                function = partial(self.apply_layers, needs_grad=torch.is_grad_enabled())
                parameters = [each for each in self.parameters() if each.requires_grad]
                apply = torch.compiler.disable(ParallelApply.apply)
                return apply(function, input.tensor_split(shard_count), *parameters)
        return self.apply_layers(input, torch.is_grad_enabled())

    def apply_layers(self, input: Tensor, needs_grad: bool) -> Tensor:
        with autocast_like(input), torch.set_grad_enabled(needs_grad):  # both are thread-local
            return super().forward(input)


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


# Environment


class Episode(NamedTuple):
    step: int  # total environment steps when it ended
    episode_return: float
    length: int
    truncated: bool  # it ended at a time limit
    is_success: float | None = None  # info["is_success"], if the environment provides it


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
        thread_count = min(num_envs, get_thread_count(args))
        self.emulator = make_emulator(args, num_envs, num_threads=thread_count)
        self.num_actions = int(self.emulator.single_action_space.n)  # type: ignore[attr-defined]

    def reset(self, seed: int, step: int = 0) -> None:
        frames, info = self.emulator.reset(seed=seed)
        self.obs, self.lives = torch.from_numpy(frames).movedim(1, -1), info["lives"]
        self.returns, self.lengths = np.zeros(len(frames)), np.zeros(len(frames), int)
        self.step_count = step
        self.episodes: list[Episode] = []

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
        self.step_count += len(frames)
        self.returns += raw_reward
        self.lengths += 1
        next_obs = self.obs.clone() if done.any() else self.obs
        for index in np.flatnonzero(done):  # frames[index] already belongs to the next game
            next_obs[index] = torch.from_numpy(info["final_obs"][index]).movedim(0, -1)
            score, length = float(self.returns[index]), int(self.lengths[index])
            self.episodes.append(Episode(self.step_count, score, length, bool(truncated[index])))
            self.returns[index] = self.lengths[index] = 0
        arrays = reward.astype(np.float32), terminated, truncated, done
        reward, terminated, truncated, done = (torch.from_numpy(array) for array in arrays)
        return StepResult(next_obs, reward, terminated, truncated, done)

    def pop_episodes(self) -> list[Episode]:
        episodes, self.episodes = self.episodes, []
        return episodes

    def close(self) -> None:
        self.emulator.close()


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


def sample_env_seed() -> int:
    """Environment i uses seed + i, so passing --seed directly would correlate seeds 1 and 2."""
    return int(torch.randint(2**30, ()))


# Device and threads


def select_device(args: Args) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name, names = args.device.lower(), ["auto", "cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in names:
        raise UsageError(f"--device {args.device}: expected one of {', '.join(names)}")
    if name in gpus:  # or the optimizer and select_dtype would use the first GPU
        torch.cuda.set_device(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and is_gpu_supported() else "cpu"
    return torch.device(name)


def is_gpu_supported() -> bool:
    """Whether the GPU is no older than this torch build's oldest architecture, such as sm_75."""
    major, minor = torch.cuda.get_device_capability()
    versions = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if "sm_" in name]
    return 10 * major + minor >= min(versions, default=0)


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


def cache_autocast_weights() -> torch.autocast:
    """Cast each weight once in this context: autocast's cache lasts until the outermost exits."""
    return torch.autocast("cpu", enabled=False)


def get_thread_count(args: Args) -> int:
    """Torch's default is the number of physical cores in the process's affinity mask."""
    return torch.get_num_threads() if args.num_threads == "auto" else args.num_threads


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
import difflib
import hashlib
import itertools
import json
import os
import platform
import random
import re
import secrets
import shlex
import signal
import sys
import time
import traceback
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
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
RECORDED_PACKAGES = ("torch", "gymnasium", "numpy", "ale-py")


def train(args: Args) -> Agent:
    """Return the trained agent with its final `scores`. On a signal, save and raise SystemExit."""
    args = validate_env_flags(args)
    check_update_count(args)
    check_available_memory(7100 * args.buffer_size)  # bytes of a frame and its transition
    # Return only large blocks, such as the chunks of a loaded buffer.
    configure_malloc(M_MMAP_THRESHOLD=32 * 2**20, M_TRIM_THRESHOLD=512 * 2**20)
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


def compute_max_q(agent: Agent, args: Args) -> float:
    """The mean of max_a Q(s, a) over 250 fixed states of random play (Mnih et al. 2013, 5.1)."""
    envs, generator, states = open_eval_envs(args), torch.Generator().manual_seed(0), []
    envs.reset(0)
    for action in torch.randint(envs.num_actions, (1000, 1), generator=generator):
        envs.send(action)
        states.append(envs.recv().next_obs)
    return float(compute_q_values(agent(torch.cat(states[::4])), agent.atoms).amax(-1).mean())


EVAL_METRICS = {"max_q": compute_max_q}  # logged with each evaluation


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


def configure_malloc(**options: int) -> None:
    """Make glibc reuse freed memory in all threads: page faults on large temporaries are slow."""
    codes = {"M_TRIM_THRESHOLD": -1, "M_MMAP_THRESHOLD": -3, "M_MMAP_MAX": -4, "M_ARENA_MAX": -8}
    if platform.libc_ver()[0] == "glibc":
        for name, value in (options | {"M_ARENA_MAX": 1}).items():
            ctypes.CDLL(None).mallopt(codes[name], value)


def resolve_env_id(env_id: str) -> str:
    """Return the registered spelling of a game's id."""
    env_ids = {name.lower(): name for name, spec in gym.registry.items() if "game" in spec.kwargs}
    name = env_id.strip().lower().removeprefix("ale_py:")
    if name not in env_ids:
        (closest_name,) = difflib.get_close_matches(name, env_ids, 1) or ["ale/breakout-v5"]
        raise UsageError(
            f"--env-id {env_id} is not an Atari game; try {env_ids[closest_name]}. For other"
            " environments use ppo_cartpole.py (discrete actions) or ppo_pendulum.py (continuous)"
        )
    return env_ids[name]


def validate_env_flags(args: Args) -> Args:
    """Resolve --env-id. Refuse options that the emulator would ignore, and unknown actions."""
    args = replace(args, env_id=resolve_env_id(args.env_id))
    if gym.spec(args.env_id).additional_wrappers:
        raise UsageError(f"--env-id {args.env_id}: its additional_wrappers cannot be applied")
    for name, value in get_emulator_options(args).items():
        if name == "game" and name not in args.env_kwargs:
            continue
        if name not in EMULATOR_DEFAULTS:
            raise UsageError(f"unsupported option {name}: expected {', '.join(EMULATOR_DEFAULTS)}")
        kind = type(EMULATOR_DEFAULTS[name])
        low, high = 1 if "frame" in name else 0, 2**31 - 1 if kind is int else 1
        is_valid_type = type(value) is kind or (type(value), kind) == (int, float)
        if not (is_valid_type and low <= value <= high):
            raise UsageError(f"{name}={value!r}: expected {kind.__name__} from {low} to {high}")
    if args.eval_only and args.run_dir:
        flags = read_run_file(args.run_dir / "agent.pt")["args"]
        saved_args = replace(args, env_id=flags["env_id"], env_kwargs=flags.get("env_kwargs", {}))
        if saved_args != args and get_action_names(saved_args) != get_action_names(args):
            expected = get_action_names(saved_args)
            raise UsageError(f"the agent needs the actions {expected}: {args.env_id} has others")
    return args


def get_action_names(args: Args) -> list[str]:
    return [action.name for action in make_emulator(args, 1).ale.get_action_set()]


def format_run_description(args: Args) -> str:
    options = get_emulator_options(args)
    sticky = options.pop("repeat_action_probability")
    protocol = [f"sticky actions {sticky}" if sticky else "no sticky actions"]
    protocol += [f"{n}={v}" for n, v in options.items() if v != EMULATOR_DEFAULTS.get(n, v)]
    precision = str(select_dtype(args)).removeprefix("torch.")
    return f"{args.env_id} ({', '.join(protocol)}) on {select_device(args)} in {precision}"


def open_eval_envs(args: Args) -> Envs:
    return Envs(args, 1)


def run_episodes(
    agent: Agent, envs: Envs, args: Args, seeds: list[int]
) -> tuple[list[Episode], list]:
    """Play a game for each seed. With --capture-video, also return the first one's frames."""
    games, frames = [], []
    for batch in itertools.batched(seeds, 32):
        games += play_games(agent, envs, args, batch)
    if args.capture_video:  # the emulator cannot render, so replay the actions in an RGB one
        emulator = make_emulator(args, 1, grayscale=False, img_height=210, img_width=160)
        frames.append(Image.fromarray(emulator.reset(seed=seeds[0])[0][0, -1]))
        frames[0].info["fps"] = fps = 60 / get_emulator_options(args)["frameskip"]
        _, actions = games[0]
        for action in actions[:-1][: int(180 * fps)]:  # at most 3 minutes
            frames.append(Image.fromarray(emulator.step(np.array([action]))[0][0, -1]))
    return [episode for episode, _ in games], frames


def play_games(agent: Agent, envs: Envs, args: Args, seeds: Sequence[int]) -> list[tuple]:
    """Return each game's episode and actions. Each has its own emulator and random stream."""
    games = [envs, *(open_eval_envs(args) for _ in seeds[1:])]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    actions: list[list[int]] = [[] for _ in seeds]
    for game, seed in zip(games, seeds, strict=True):
        game.reset(seed)
    running = list(range(len(seeds)))
    with cache_autocast_weights():
        while running:
            probs = agent.get_eval_probs(torch.cat([games[i].obs for i in running])).cpu()
            for row, i in enumerate(running):
                action = torch.multinomial(probs[row], 1, generator=generators[i])
                games[i].send(action)
                actions[i].append(int(action))
            running = [i for i in running if not games[i].recv().done]
    return [(game.episodes[0], actions[i]) for i, game in enumerate(games)]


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
