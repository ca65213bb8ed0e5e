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
#     "ufal.pybox2d>=2.3.10.5",
# ]
# ///
"""Advantage actor-critic (A2C) for any Gymnasium task with discrete actions.

Take a few steps in several environments at once. A critic estimates how much better than expected
each action turned out. Take one gradient step that makes the better actions more likely and the
critic more exact, and throw the data away. Mnih et al. 2016, https://arxiv.org/abs/1602.01783

    python a2c_lunarlander.py --env-id LunarLander-v3 --run-dir runs/lander   # train
    python a2c_lunarlander.py --run-dir runs/lander                           # continue
    python a2c_lunarlander.py --run-dir runs/lander --eval-only --capture-video

The departures from the paper:

- The environments step together, where the paper's workers are asynchronous.
- Advantages are generalised advantage estimates, not n-step ones, and are normalised.
- Observations and the critic's targets are normalised by their running mean and variance.
- Actor and critic are separate networks, with layer normalisation.
- The entropy bonus starts large, which shows the critic many states, and is annealed to zero.
- RMSProp has Adam's bias correction.
- At a time limit, the value of the last state stands in for the rest of the episode.

Shapes: T steps in a rollout, N environments, B samples in a batch, D numbers in an observation,
A actions. Read `train` first, then `compute_gae` and `policy_gradient_loss`.
"""

import importlib
import itertools
import json
import math
import os
import re
import secrets
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, get_args

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass(frozen=True)
class Range:
    """The values that a numeric flag may take, both ends included."""

    low: float
    high: float


@dataclass(frozen=True)
class Args:
    """Train A2C on a task with discrete actions. A step is one action in one environment."""

    env_id: str = "LunarLander-v3"
    """A Gymnasium id; module:EnvId imports your module first."""
    seed: Annotated[int, Range(0, 2**32 - 1)] = 1
    """Decides the first weights, the episodes and every random choice."""
    total_timesteps: Annotated[int, Range(1, 1e12)] = 1_200_000
    """Steps to train for; the schedules span them."""
    num_envs: Annotated[int, Range(1, 4096)] = 32
    """Environments that step together."""
    num_steps: Annotated[int, Range(1, 1e5)] = 8
    """Steps in each environment between updates."""
    learning_rate: Annotated[float, Range(1e-10, 1)] = 3e-3
    """RMSProp's step size."""
    gamma: Annotated[float, Range(0, 1)] = 0.997
    """The discount."""
    gae_lambda: Annotated[float, Range(0, 1)] = 0.8
    """Advantages trust the critic at 0, and the rewards that followed at 1."""
    ent_coef: Annotated[float, Range(0, 100)] = 0.1
    """The weight of the entropy bonus."""
    vf_coef: Annotated[float, Range(0, 100)] = 0.5
    """The weight of the value loss, which is half the squared error."""
    max_grad_norm: Annotated[float, Range(1e-6, 1e9)] = 10
    """Longer gradients are scaled down to this length."""
    anneal_lr: bool = True
    """Take the learning rate linearly to zero."""
    anneal_ent: bool = True
    """Take the entropy bonus linearly to zero."""
    norm_adv: bool = True
    """Give each rollout's advantages mean 0 and standard deviation 1."""
    train_max_steps: Annotated[int | None, Range(1, 1e9)] = None
    """Cut training episodes at this length, as a time limit does, to practise their starts."""
    hidden_size: Annotated[int, Range(1, 8192)] = 128
    """Units in each of the two hidden layers."""

    run_dir: Path | None = None
    """Where the run lives (by default a new folder in runs/). A run that is there continues."""
    stop_at: Annotated[int | None, Range(1, 1e12)] = None
    """Save, evaluate and stop at this step; the schedules still span --total-timesteps."""
    eval_only: bool = False
    """Evaluate the agent in --run-dir, and do not train."""
    eval_episodes: Annotated[int, Range(0, 1e6)] = 10
    """Whole episodes in each evaluation; 0 turns evaluation off."""
    eval_every: Annotated[int, Range(1, 1e12)] = 250_000
    """Steps between evaluations. There is always one at the end."""
    eval_max_steps: Annotated[int, Range(1, 1e9)] = 10_000
    """The length at which an evaluation episode is cut, if the task has no time limit."""
    capture_video: bool = False
    """Save the first episode of each evaluation as a GIF in the run's videos/ folder."""
    log_every: Annotated[int, Range(1, 1e12)] = 1000
    """Steps between points in TensorBoard."""
    save_every: Annotated[float, Range(0, 1e9)] = 60
    """Seconds between checkpoints; longer where saving would take over 1% of the time."""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto is the CPU, which is faster for networks this small."""
    num_threads: Annotated[int | Literal["auto"], Range(1, 1024)] = "auto"
    """CPU threads for the networks; auto is one, which is fastest for networks this small."""

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    def check(self) -> None:
        """Refuse flags that do not fit together."""
        require(self.batch_size > 1, "--num-envs x --num-steps must be 2 or more; raise either")


# Environment


def action_decoder(space: gym.Space, args: Args) -> tuple[int, Callable[[np.ndarray], Any]]:
    """The number of actions, and a function from the agent's actions [N] to the task's."""
    if not isinstance(space, gym.spaces.Discrete):
        raise unsupported(space, args)
    return int(space.n), lambda action: (action + space.start).tolist()


class Outcome(NamedTuple):
    """What one action in each environment led to."""

    next_obs: Tensor  # [N, D] the state that followed, even if it ended the episode
    reward: Tensor  # [N]
    terminated: Tensor  # [N] the episode is over: no more reward follows
    truncated: Tensor  # [N] a time limit cut it short: more reward would have followed


class Envs:
    """N copies of a task, with flat observations. Each starts again as soon as it ends."""

    def __init__(self, args: Args, num_envs: int, **options: Any) -> None:
        self.copies = [make_env(args, **options) for _ in range(num_envs)]
        self.space = self.copies[0].observation_space
        self.obs_size = gym.spaces.flatdim(self.space)
        self.num_actions, self.decode = action_decoder(self.copies[0].action_space, args)
        self.tally = Tally(num_envs)

    def flatten(self, observations: Sequence[Any]) -> Tensor:
        if not isinstance(self.space, gym.spaces.Box):  # which only needs the reshape
            observations = [gym.spaces.flatten(self.space, obs) for obs in observations]
        flat = np.array(observations, np.float32).reshape(len(observations), -1)
        return torch.from_numpy(finite(flat, "an observation"))

    def reset(self, seed: int) -> None:
        starts = [env.reset(seed=seed + i)[0] for i, env in enumerate(self.copies)]
        self.obs = self.flatten(starts)  # [N, D] what to act on

    def step(self, action: Tensor) -> Outcome:
        # A plain loop keeps each episode's last observation, and skips merging the info dicts.
        pairs = zip(self.copies, self.decode(action.numpy()), strict=True)
        observations, rewards, *ends, _ = zip(*[env.step(a) for env, a in pairs], strict=True)
        reward = finite(np.array(rewards, float).ravel(), "a reward")
        terminated, truncated = np.array(ends, bool).reshape(2, -1)
        ended = terminated | truncated
        self.tally.add(reward, ended)

        self.obs = next_obs = self.flatten(observations)
        if ended.any():
            self.obs = next_obs.clone()
            self.obs[ended] = self.flatten([self.copies[i].reset()[0] for i in ended.nonzero()[0]])
        return Outcome(
            next_obs,
            reward=torch.from_numpy(reward.astype(np.float32)),
            terminated=torch.from_numpy(terminated),
            truncated=torch.from_numpy(truncated & ~terminated),
        )


# Network


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that it has seen. Saved with the agent."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, *shape: int, clip: float = 10) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))
        self.register_buffer("count", torch.tensor(0))

    def observe(self, batch: Tensor) -> None:
        """Pool the batch's mean and variance with those so far."""
        self.count += len(batch)
        share = len(batch) / self.count
        var, mean = torch.var_mean(batch, 0, correction=0)
        self.var.lerp_(var + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)

    def forward(self, raw: Tensor) -> Tensor:
        return ((raw - self.mean) / (self.var + 1e-8).sqrt()).clamp(-self.clip, self.clip)

    def denormalize(self, standard: Tensor) -> Tensor:
        return standard * (self.var + 1e-8).sqrt() + self.mean


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights, which keep a signal's size from layer to layer, and zero biases."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: int, outputs: int, *, gain: float) -> nn.Module:
    return nn.Sequential(
        orthogonal(nn.Linear(inputs, hidden)),
        nn.LayerNorm(hidden, elementwise_affine=False),
        nn.ReLU(),
        orthogonal(nn.Linear(hidden, hidden)),
        nn.LayerNorm(hidden, elementwise_affine=False),
        nn.ReLU(),
        orthogonal(nn.Linear(hidden, outputs), gain),
    )


class Agent(nn.Module):
    """A categorical policy, and a critic of the normalised return."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.device = pick_device(args)
        self.obs_scale = Normalizer(envs.obs_size)
        self.value_scale = Normalizer(clip=math.inf)  # a rare, large reward counts in full
        # The small gain makes the first policy nearly uniform.
        self.actor = mlp(envs.obs_size, args.hidden_size, envs.num_actions, gain=0.01)
        # The critic starts at 0, so that only real rewards set its normaliser.
        self.critic = mlp(envs.obs_size, args.hidden_size, 1, gain=0)
        self.to(self.device)

    def policy(self, obs: Tensor) -> Tensor:
        """The log-probability of every action [B, A]."""
        return self.actor(self.obs_scale(obs.to(self.device))).log_softmax(-1)

    def value(self, obs: Tensor) -> Tensor:
        """The state's normalised value [B]."""
        return self.critic(self.obs_scale(obs)).squeeze(-1)

    def explore(self, obs: Tensor) -> Tensor:
        return sample(self.policy(obs))

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """Actions [B] for evaluation: the likeliest."""
        return self.policy(obs).argmax(-1).cpu()


def sample(log_probs: Tensor) -> Tensor:
    """One action [B] from each row of [B, A], on the CPU, where the environments are."""
    return torch.multinomial(log_probs.exp().cpu(), 1).squeeze(-1)


def pick(per_action: Tensor, action: Tensor) -> Tensor:
    """From [B, A], each row's entry for its action [B]."""
    return per_action.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def entropy_of(log_probs: Tensor) -> Tensor:
    """The entropy [B] of each row of [B, A]."""
    return -(log_probs.exp() * log_probs).sum(-1)


# Buffer


class Rollout(NamedTuple):
    """T steps of each environment."""

    obs: Tensor  # [T, N, D]
    action: Tensor  # [T, N, ...]
    next_obs: Tensor  # [T, N, D]
    reward: Tensor  # [T, N]
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]


def collect(agent: Agent, envs: Envs, num_steps: int) -> Rollout:
    steps = []
    with torch.inference_mode():
        for _ in range(num_steps):
            obs = envs.obs
            action = agent.explore(obs)
            steps.append((obs, action, *envs.step(action)))
    return Rollout(*(torch.stack(column).to(agent.device) for column in zip(*steps, strict=True)))


# Equations


def compute_gae(
    reward: Tensor,  # [T, N]
    value: Tensor,  # [T, N] V(s) of the state that each step started in
    next_value: Tensor,  # [T, N] V(s') of the state that it led to, before any reset
    terminated: Tensor,  # [T, N]
    truncated: Tensor,  # [T, N]
    *,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates [T, N] (Schulman et al. 2016, eq. 16).

    A terminal state is worth nothing. A state at a time limit keeps its value. Either way the
    next step belongs to another episode, so the sum of TD errors stops there.
    """
    td_error = reward + gamma * next_value * ~terminated - value
    carry = gamma * gae_lambda * ~(terminated | truncated)
    advantage = td_error.clone()
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def policy_gradient_loss(
    log_prob: Tensor,  # [B] log pi(a|s)
    advantage: Tensor,  # [B]
) -> Tensor:
    """A loss whose gradient is the policy gradient, negated (Mnih et al. 2016, section 4)."""
    return -(log_prob * advantage).mean()


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one that is no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


# Training


@torch.no_grad()
def advantages_and_targets(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Advantages [T, N], and the critic's targets [T, N].

    The critic predicts (return - mean) / std, so that one learning rate suits any scale of reward.
    GAE needs the real units, so values go there and back. The mean and the std move on the way.
    """
    both = torch.stack([rollout.obs, rollout.next_obs])
    value, next_value = agent.value_scale.denormalize(agent.value(both))
    advantage = compute_gae(
        rollout.reward, value, next_value, rollout.terminated, rollout.truncated,
        gamma=args.gamma, gae_lambda=args.gae_lambda,
    )  # fmt: skip
    agent.value_scale.observe((value + advantage).flatten())
    return advantage, agent.value_scale(value + advantage)


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, args: Args, remaining: float
) -> dict[str, Tensor | float]:
    """One gradient step. The schedules follow `remaining`, which falls from 1 to 0."""
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
    ent_coef = args.ent_coef * (remaining if args.anneal_ent else 1)
    optimizer.param_groups[0]["lr"] = learning_rate
    advantage, value_target = advantages_and_targets(agent, rollout, args)
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

    log_probs, value = agent.policy(rollout.obs), agent.value(rollout.obs)
    policy_loss = policy_gradient_loss(pick(log_probs, rollout.action), advantage)
    value_loss = 0.5 * (value - value_target).square().mean()
    entropy = entropy_of(log_probs).mean()
    loss = policy_loss + args.vf_coef * value_loss - ent_coef * entropy
    grad_norm = gradient_step(optimizer, loss, max_grad_norm=args.max_grad_norm)

    return {
        "losses/policy_loss": policy_loss.detach(),
        "losses/value_loss": value_loss.detach(),
        "losses/entropy": entropy.detach(),
        "losses/grad_norm": grad_norm,
        "losses/explained_variance": explained_variance(value.detach(), value_target),
        "charts/learning_rate": learning_rate,
        "charts/ent_coef": ent_coef,
    }


def gradient_step(
    optimizer: torch.optim.Optimizer, loss: Tensor, *, max_grad_norm: float
) -> Tensor:
    """Take one gradient step, and return the gradient's norm before it was clipped."""
    optimizer.zero_grad()
    loss.backward()
    weights = optimizer.param_groups[0]["params"]
    norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    # The CPU skips a clip that would change nothing. A GPU would have to be waited for, to know.
    if not norm.is_cpu or norm > max_grad_norm:
        nn.utils.clip_grads_with_norm_(weights, max_grad_norm, norm)
    optimizer.step()
    return norm


def train(args: Args) -> Agent:
    """Algorithm S3 of the paper, with all the workers in step."""
    set_up(args)
    envs = Envs(args, args.num_envs)
    bytes_per_step = 50 * (envs.obs_size + args.hidden_size)
    require_memory(bytes_per_step * args.batch_size, "--num-envs or --num-steps")
    agent = Agent(args, envs)
    # Adam without momentum is RMSProp, and has a fused kernel. `update` sets its rate.
    optimizer = torch.optim.Adam(agent.parameters(), betas=(0.0, 0.99), eps=1e-5, fused=True)

    # Run restores these from --run-dir. Its steps are a range that saves and evaluates on the way.
    run = Run(args, agent=agent, optimizer=optimizer)
    envs.reset(draw_seed())
    for step in run.steps(args.batch_size):
        rollout = collect(agent, envs, args.num_steps)
        metrics = update(agent, optimizer, rollout, args, remaining=1 - step / args.total_timesteps)
        agent.obs_scale.observe(rollout.obs.flatten(0, 1))  # last, for it changes the policy
        run.log(metrics, envs.tally)
    return agent


def play(agent: Agent, envs: Envs, seed: int) -> Iterator[None]:
    """Play one whole episode in a single environment, yielding before each step."""
    envs.reset(seed)
    while True:
        yield
        outcome = envs.step(agent.act(envs.obs))
        if outcome.terminated or outcome.truncated:
            return


def evaluate(agent: Agent, args: Args) -> dict[str, float]:
    """The mean and the spread of the return over whole episodes."""
    envs = Envs(args, 1, evaluation=True)
    for _ in range(args.eval_episodes):
        list(play(agent, envs, draw_seed()))
    return envs.tally.summary()


# ==================================================================================================
# The algorithm ends here, and you may stop reading. The rest is run support: the machine, flags,
# the run directory, logs and video.
# ==================================================================================================

SCRIPT = Path(__file__).name
FORMAT = 1  # of the run directory
ROW = "{},{:.3f},{:.10g},{}\n"  # of episodes.csv
BAR: dict[str, Any] = {"unit": " steps", "unit_scale": True}
LIBRARIES = ("torch", "gymnasium", "numpy")
UNSAVED_FLAGS = {"run_dir", "stop_at", "eval_only", "device", "num_threads"}
FREE_FLAGS = UNSAVED_FLAGS | {  # a run that continues may change these
    "eval_episodes", "eval_every", "eval_max_steps", "capture_video", "log_every", "save_every",
    "precision",
}  # fmt: skip


def set_up(args: Args) -> None:
    """Check the flags, and prepare torch."""
    check_flags(args)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1 if args.num_threads == "auto" else args.num_threads)
    if args.capture_video:  # find out now, not after training
        make_env(args).close()
        try:
            with make_env(args, render_mode="rgb_array") as env:
                env.reset()
                picture(env)
        except Exception as error:
            raise UsageError(
                f"{args.env_id} cannot draw itself as an rgb_array ({type(error).__name__});"
                " use --no-capture-video, or for MuJoCo without a screen set MUJOCO_GL=egl"
            ) from error


def pick_device(args: Args) -> torch.device:
    return torch.device("cpu" if args.device == "auto" else args.device)


def first_defaults(typed: Args) -> Args:
    """What the flags of a new run are when they are not typed."""
    return Args()


def find_env_id(typed: str) -> str:
    """The registered spelling of an id. The module of a module:EnvId is imported on the way."""
    module, colon, name = typed.strip().rpartition(":")
    if module:
        sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise UsageError(f"--env-id {typed}: {error}; install it, or run beside it") from error
    known = {known.lower(): known for known in gym.registry}
    return module + colon + (name if name in gym.registry else known.get(name.lower(), name))


def make_env(args: Args, *, evaluation: bool = False, **options: Any) -> gym.Env:
    try:
        env = gym.make(args.env_id, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError) as error:
        hint = "Atari games need ppo_atari.py, and your own task is module:EnvId"
        raise UsageError(f"--env-id {args.env_id}: {error}\n{hint}") from error
    space = env.observation_space
    require(
        space.is_np_flattenable and gym.spaces.flatdim(space) <= 20_000,
        f"--env-id {args.env_id} must observe a fixed count of numbers, up to 20,000;"
        " for an Atari game's pictures use ppo_atari.py",
    )
    limit = args.train_max_steps
    if evaluation:
        limit = None if env.spec and env.spec.max_episode_steps else args.eval_max_steps
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def unsupported(space: gym.Space, args: Args) -> Exception:
    mend = "wrap it, so that they are Discrete or a bounded Box of floats"
    if isinstance(space, gym.spaces.Discrete):
        mend = "use a2c_lunarlander.py or sac_discrete_pendulum.py"
    elif isinstance(space, gym.spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        mend = "use ppo_pendulum.py or sac_discrete_pendulum.py"
    return UsageError(f"--env-id {args.env_id} has the actions {space}; {mend}")


def finite(values: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise FloatingPointError(f"the environment gave {what} that is not finite")
    return values


def describe(args: Args) -> str:
    return f"{args.env_id} on {pick_device(args)} in float32"


def picture(env: gym.Env) -> Image.Image:
    image = Image.fromarray(np.asarray(env.render(), np.uint8))
    image.thumbnail((400, 400))
    return image.quantize(method=Image.Quantize.FASTOCTREE)


def film(agent: Agent, args: Args) -> tuple[list[Image.Image], float]:
    """Pictures of one episode, and the seconds that each lasts."""
    envs = Envs(args, 1, evaluation=True, render_mode="rgb_array")
    with envs.copies[0] as env:
        pictures = [picture(env) for _ in itertools.islice(play(agent, envs, draw_seed()), 1000)]
    return pictures, 1 / min(env.metadata.get("render_fps", 30), 50)  # GIF's top speed


class UsageError(Exception):
    """A mistake that the user can fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_memory(needed: int, flags: str) -> None:
    free = psutil.virtual_memory().available
    require(
        needed < free,
        f"this run needs {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free;"
        f" lower {flags}",
    )


def draw_seed() -> int:
    """A seed for environments. They add their index to it, so --seed itself would not do."""
    return int(torch.randint(2**30, ()))


class Tally:
    """Adds up the episodes of N environments."""

    def __init__(self, num_envs: int) -> None:
        self.steps = 0
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self.finished: list[tuple[int, float, int]] = []  # last step, return, length

    def add(self, reward: np.ndarray, ended: np.ndarray) -> None:
        self.steps += len(reward)
        self.returns += reward
        self.lengths += 1
        for i in ended.nonzero()[0]:
            self.finished.append((self.steps, float(self.returns[i]), int(self.lengths[i])))
            self.returns[i] = self.lengths[i] = 0

    def summary(self) -> dict[str, float]:
        _, returns, lengths = np.transpose(self.finished)
        return {"return": returns.mean(), "return_std": returns.std(), "length": lengths.mean()}


class Run:
    """A run directory. It restores `state` from there, and saves and logs as the run goes."""

    def __init__(self, args: Args, **state: Any) -> None:
        task = re.sub(r"[^\w-]+", "-", args.env_id)
        name = f"{Path(SCRIPT).stem}-{task}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.dir = args.run_dir or Path("runs", name)
        self.args, self.state = replace(args, run_dir=self.dir), state
        self.step, self.seconds, self.end = 0, 0.0, last_step(args)
        self.episodes: list[tuple[int, float, float, int]] = []  # the rows of episodes.csv
        self.saved_step, self.stop_signal, self.evaluating = -1, 0, False
        with ExitStack() as resources:
            try:
                self.dir.mkdir(parents=True, exist_ok=True)
                resources.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
            except OSError as error:
                busy = isinstance(error, filelock.Timeout)
                cause = "another process is training there" if busy else error.strerror
                raise UsageError(f"--run-dir {self.dir}: {cause}; choose another") from error
            if any(self.dir.glob("*.pt")):
                self.restore()
            self.resources = resources.pop_all()
        self.start, self.charted = self.step, len(self.episodes)

    def restore(self) -> None:
        with reading(self.dir / "checkpoint.pt") as saved:
            for name, part in self.state.items():
                part.load_state_dict(saved["state"][name])
            self.step, self.seconds = saved["step"], saved["seconds"]
            self.episodes = saved["episodes"]
            torch.set_rng_state(saved["random"])
            if saved["args"]["total_timesteps"] != self.args.total_timesteps:
                say(f"the schedules now stretch to {self.args.total_timesteps:,} steps")

    def header(self) -> dict[str, Any]:
        flags = {name: v for name, v in asdict(self.args).items() if name not in UNSAVED_FLAGS}
        return {"script": SCRIPT, "format": FORMAT, "args": flags}

    def steps(self, stride: int, about: str = "") -> Iterator[int]:
        """Yield the step at which each turn of the training loop starts; a turn takes `stride`."""
        with self.resources:
            self.open()
            say(f"{describe(self.args)}{about}, steps {self.step:,} to {self.end:,}, in {self.dir}")
            while self.step < self.end and not self.stop_signal:
                yield self.step
                self.step += stride
                self.seconds = time.monotonic() - self.clock_zero
                if self.step % self.args.log_every < stride or self.step >= self.end:
                    self.chart()
                if self.step % self.args.eval_every < stride and self.step < self.end:
                    self.evaluate()
                if time.monotonic() > self.next_save:
                    self.save()
            if self.charted < len(self.episodes):
                self.chart()
            if self.saved_step != self.step:
                self.save()
            scores = self.evaluate()
        if self.stop_signal:
            say(f"saved at step {self.step:,}; give the same --run-dir to continue")
            sys.exit(128 + self.stop_signal)
        report(self.dir, self.step, self.seconds, scores)

    def open(self) -> None:
        """Take over the signals and start the logs, dropping whatever followed the checkpoint."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # a closed terminal, unless this is under nohup
        for number in numbers:
            self.resources.callback(signal.signal, number, signal.signal(number, self.on_signal))
        with replacing(self.dir / "config.json", "w") as file:
            versions = {name: version(name) for name in LIBRARIES}
            json.dump(self.header() | {"versions": versions}, file, indent=2)
        with replacing(self.dir / "episodes.csv", "w") as file:
            file.write("step,seconds,return,length\n")
            file.writelines(ROW.format(*episode) for episode in self.episodes)
        enter = self.resources.enter_context
        self.csv = enter((self.dir / "episodes.csv").open("a"))
        self.board = enter(SummaryWriter(self.dir.resolve(), purge_step=self.step + 1))
        self.bar = enter(tqdm(initial=self.step, total=self.end, delay=1, disable=None, **BAR))
        now = time.monotonic()
        self.clock_zero, self.opened = now - self.seconds, now
        self.next_save, self.next_line = now + self.args.save_every, now + 10

    def on_signal(self, number: int, _frame: object) -> None:
        """Training stops at the end of its turn, when the state is whole; evaluation at once."""
        self.stop_signal = number
        if self.evaluating:
            self.evaluating = False
            raise KeyboardInterrupt

    def log(self, metrics: dict[str, Tensor | float], tally: Tally) -> None:
        """Take this turn's metrics, and the episodes that have ended."""
        self.metrics = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in self.metrics.items():
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {value} at step {self.step:,}")
        seconds = time.monotonic() - self.clock_zero
        for step, score, length in tally.finished:
            self.episodes.append((self.start + step, seconds, score, length))
            self.csv.write(ROW.format(*self.episodes[-1]))
        tally.finished.clear()

    def chart(self) -> None:
        """Bring episodes.csv, TensorBoard and the progress bar up to date."""
        scalars = self.metrics | {"charts/SPS": self.step / self.seconds}
        self.csv.flush()
        if new := self.episodes[self.charted :]:
            self.charted = len(self.episodes)
            *_, score, length = np.mean(new, axis=0)
            scalars |= {"charts/episodic_return": score, "charts/episodic_length": length}
        for tag, value in scalars.items():
            self.board.add_scalar(tag, value, self.step)

        recent = f"return {np.mean(self.episodes[-100:], axis=0)[2]:.1f}" if self.episodes else ""
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(self.step - self.bar.n)
        if self.bar.disable and (now := time.monotonic()) > self.next_line:  # there is no terminal
            progress = self.step, self.end, now - self.opened
            say(tqdm.format_meter(*progress, ncols=0, initial=self.start, postfix=recent, **BAR))
            self.next_line = now + 10

    def evaluate(self) -> dict[str, float]:
        started, scores = time.monotonic(), {}
        with suppress(KeyboardInterrupt):
            self.evaluating = True
            if not self.stop_signal:
                scores = evaluate_and_film(self.state["agent"], self.args, self.step)
            self.evaluating = False
        for name, score in scores.items():
            self.board.add_scalar(f"eval/{name}", score, self.step)
        self.clock_zero += time.monotonic() - started  # evaluation is not training time
        return scores

    def save(self) -> None:
        started = time.monotonic()
        self.board.flush()
        header = self.header() | {"step": self.step, "seconds": self.seconds}
        state = {name: on_cpu(part.state_dict()) for name, part in self.state.items()}
        if not all(weights.isfinite().all() for weights in state["agent"].values()):
            raise FloatingPointError(f"a weight is not finite at step {self.step:,}")
        with replacing(self.dir / "checkpoint.pt", "wb") as file:
            rest = {"state": state, "episodes": self.episodes, "random": torch.get_rng_state()}
            torch.save(header | rest, file)
        with replacing(self.dir / "agent.pt", "wb") as file:
            torch.save(header | {"agent": state["agent"]}, file)
        self.saved_step, now = self.step, time.monotonic()
        self.next_save = now + max(self.args.save_every, 100 * (now - started))


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal or pipe must not keep the run from saving
        tqdm.write(message, file=sys.stderr)


def on_cpu(state: Any) -> Any:
    """A state that loads on a machine without a GPU."""
    if isinstance(state, dict):
        return {name: on_cpu(value) for name, value in state.items()}
    return state.cpu() if isinstance(state, Tensor) else state


def last_step(args: Args) -> int:
    return min(args.total_timesteps, args.stop_at or args.total_timesteps)


@contextmanager
def replacing(path: Path, mode: str) -> Iterator[IO[Any]]:
    """Write a file that takes the place of `path` only once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open(mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second
        cause = getattr(error, "strerror", None) or "is the disk full?"
        raise OSError(f"cannot write {path} ({cause})") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """The contents of a file that this script saved. Any failure to use them names the file."""
    require(path.is_file(), f"{path} is missing; check --run-dir")
    try:
        if path.suffix == ".json":
            saved = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
                require(not archive.testzip(), f"{path} is damaged; restore it from a copy")
            saved = torch.load(path, map_location="cpu", weights_only=True)
        require(saved["format"] <= FORMAT, f"{path} has a newer format; update {SCRIPT}")
        require(saved["script"] == SCRIPT, f"{path} belongs to {saved['script']}; run that script")
        yield saved
    except (UsageError, PermissionError, MemoryError, torch.OutOfMemoryError):
        raise  # no fault of the file
    except Exception as error:
        cause = type(error).__name__
        raise UsageError(f"{path} is damaged, or does not fit this script ({cause})") from error


def evaluate_and_film(agent: Agent, args: Args, step: int) -> dict[str, float]:
    """Evaluate and film on a random stream of their own, so that training cannot tell."""
    seed = int(np.random.SeedSequence(args.seed).generate_state(1)[0])
    with torch.random.fork_rng(devices=[]):
        scores = {}
        if args.eval_episodes:
            say(f"evaluating {args.eval_episodes} episodes at step {step:,}")
            torch.manual_seed(seed)
            scores = evaluate(agent, args)
            say(f"mean return {scores['return']:.1f}, spread {scores['return_std']:.1f}")
        if args.capture_video and args.run_dir:
            torch.manual_seed(seed)
            (first, *rest), seconds = film(agent, args)
            (args.run_dir / "videos").mkdir(exist_ok=True)
            with replacing(args.run_dir / "videos" / f"step-{step}.gif", "wb") as file:
                first.save(
                    file, "GIF", save_all=True, append_images=rest, duration=1000 * seconds, loop=0
                )
    return scores


def report(run_dir: Path, step: int, seconds: float, scores: dict[str, float]) -> None:
    """The one line on standard output."""
    line = {"run_dir": str(run_dir), "step": step, "seconds": seconds}
    line |= {"steps_per_second": step / seconds if step else None, "eval_return": None}
    print(json.dumps(line | {f"eval_{name}": score for name, score in scores.items()}), flush=True)


def saved_flags(args: Args) -> Args | None:
    """The flags of the run in --run-dir, if there is one."""
    if args.run_dir is None:
        require(not args.eval_only, "--eval-only needs the --run-dir of a trained agent")
        return None
    path = args.run_dir / ("agent.pt" if args.eval_only else "config.json")
    if not (args.eval_only or os.path.exists(path)):
        require(
            not any(args.run_dir.glob("[!.]*")),
            f"--run-dir {args.run_dir} holds files but no config.json; choose an empty folder",
        )
        return None
    with reading(path) as saved:
        flags = Args(**{k: v for k, v in saved["args"].items() if k not in UNSAVED_FLAGS})
        # Making module:EnvId imports that module, and a file must not be able to ask for that.
        require(
            ":" not in flags.env_id or flags.env_id == find_env_id(args.env_id),
            f"{path} names a module to import; if you trust it, add --env-id {flags.env_id}",
        )
        return flags


def check_value(flag: str, value: Any, annotation: Any) -> None:
    """A number is in its Range, and a word is one of its choices."""
    match get_args(annotation):
        case kind, Range(low, high):
            whole = float not in (kind, *get_args(kind))
            require(
                isinstance(value, int if whole else int | float) and low <= value <= high,
                f"{flag} must be a {'whole ' * whole}number from {low:.10g} to {high:.10g},"
                f" not {value}",
            )
        case (str(), *_) as choices:
            require(value in choices, f"{flag} must be one of: {', '.join(choices)}")


def check_flags(args: Args) -> None:
    """Each flag makes sense, and agrees with the run that is being continued."""
    saved = saved_flags(args)
    begun = args.run_dir and any(args.run_dir.glob("*.pt"))
    for field in fields(args):
        flag, value = "--" + field.name.replace("_", "-"), getattr(args, field.name)
        if value != field.default:
            check_value(flag, value, field.type)
        # Even before a checkpoint, the saved flags would hide those of another preset.
        fixed = (begun and field.name not in FREE_FLAGS) or flag == "--preset"
        if saved and fixed and value != (old := getattr(saved, field.name)):
            require(
                (flag == "--total-timesteps" and value > old)
                or (flag == "--seed" and args.eval_only),
                f"{flag} is {old} for the run in {args.run_dir}, and cannot change to {value};"
                " leave it out, or choose a new --run-dir",
            )
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    devices = ["auto", "cpu", *(["cuda", *gpus] if gpus else [])]
    require(
        args.device in devices, f"--device {args.device} is not here; use {' or '.join(devices)}"
    )
    args.check()


def read_word(word: str) -> int | float | str:
    """A count however it is typed (1e6, 1_000_000), or a choice in any letter case."""
    try:
        return int(float(word)) if float(word).is_integer() else float(word)
    except ValueError:
        return word.strip().lower()


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Typed flags override those of the run in --run-dir, or else those of the preset."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def _(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if info.type is int or info.type_origin is Literal:  # check_flags judges the values
            return tyro.constructors.PrimitiveConstructorSpec(
                nargs=1,
                metavar="INT" if info.type is int else "{" + ",".join(get_args(info.type)) + "}",
                instance_from_str=lambda words: read_word(words[0]),
                is_instance=lambda value: isinstance(value, int | str),
                str_from_instance=lambda value: [str(value)],
            )
        return None

    def parse(default: Args) -> Args:
        args = tyro.cli(Args, args=argv, default=default, registry=registry)
        run_dir = args.run_dir and args.run_dir.expanduser()
        return replace(args, run_dir=run_dir, device=args.device.lower())

    typed = parse(Args())
    default = saved_flags(typed) or first_defaults(typed)
    if typed.eval_only and not default.eval_episodes:
        default = replace(default, eval_episodes=Args.eval_episodes)
    args = parse(default)
    return replace(args, env_id=find_env_id(args.env_id))


def read_agent(args: Args) -> tuple[Agent, int, float]:
    """The agent in --run-dir, with the steps and the seconds that it trained for."""
    assert args.run_dir
    agent = Agent(args, Envs(args, 1))
    with reading(args.run_dir / "agent.pt") as saved:
        agent.load_state_dict(saved["agent"])
        return agent, saved["step"], saved["seconds"]


def load_agent(args: Args) -> Agent:
    """The trained agent in --run-dir, for your own code."""
    return read_agent(args)[0]


def train_or_evaluate(args: Args) -> None:
    if args.run_dir and os.path.exists(args.run_dir / "agent.pt"):
        set_up(args)
        agent, step, seconds = read_agent(args)
        if args.eval_only or step >= last_step(args):
            say(f"{describe(args)}, not training: the agent of step {step:,} in {args.run_dir}")
            report(args.run_dir, step, seconds, evaluate_and_film(agent, args, step))
            return
    train(args)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        train_or_evaluate(parse_args(argv))
    except UsageError as error:
        say(f"error: {error}")
        return 2
    except (OSError, FloatingPointError) as error:
        say(f"error: {error}; what was saved before is untouched")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what simulators print from C goes to standard error, away from the JSON line
    # TensorBoard's thread hands a full disk on to main, so it needs no traceback of its own.
    threading.excepthook = lambda failure: say(f"error in a thread: {failure.exc_value}")
    sys.exit(main())
