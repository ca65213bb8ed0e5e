"""Time each script and its baseline alternately, and print the script's speedup.

    pip install ".[peers]"
    python benchmarks/throughput.py ppo_atari.py --rounds 3

Run nothing else on the machine meanwhile.
"""

import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import tyro
from runner import measure_command, print_machine
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@dataclass(frozen=True)
class Benchmark:
    baseline: str  # its name on PyPI
    env_id: str
    num_envs: int
    warmup_steps: int  # per environment, before the timed steps
    steps: int  # per environment
    flags: str | None  # make the script do the baseline's work; None compares whole default runs
    baseline_num_envs: int | None = None  # where a preset competes with the baseline's own settings


SB3 = "stable-baselines3"
BENCHMARKS = {
    "ppo_atari": Benchmark(SB3, "BreakoutNoFrameskip-v4", 8, 128, 512, ""),
    "rainbow_atari": Benchmark(
        "tianshou", "SpaceInvadersNoFrameskip-v4", 8, 16, 96, "--buffer-size 1e5"
    ),
    "a2c_lunarlander": Benchmark(
        SB3, "LunarLander-v3", 8, 250, 2500, "--num-steps 5 --hidden-size 64"
    ),
    "ppo_cartpole": Benchmark(SB3, "CartPole-v1", 16, 128, 2560, ""),
    "ppo_pendulum": Benchmark(SB3, "Pendulum-v1", 4, 0, 25_000, None),
    "ppo_pendulum:mujoco": Benchmark(SB3, "Hopper-v5", 32, 64, 640, "--preset mujoco", 1),
    "sac_discrete_pendulum": Benchmark(SB3, "Pendulum-v1", 1, 0, 20_000, None),
}


def measure_script(name: str, benchmark: Benchmark, *argv: str) -> float:
    """Return the script's steps per second after the warm-up, by its TensorBoard log."""
    warmup_steps = benchmark.warmup_steps * benchmark.num_envs
    final_step = warmup_steps + benchmark.steps * benchmark.num_envs
    flags = f"--env-id {benchmark.env_id} --num-envs {benchmark.num_envs} --eval-episodes 0"
    flags += f" --stop-at {final_step} --log-every {warmup_steps} {benchmark.flags}"
    if name == "rainbow_atari":
        flags += f" --learning-starts {8 * benchmark.num_envs}"
    with tempfile.TemporaryDirectory() as run_dir:
        script = name.partition(":")[0] + ".py"
        report = measure_command(script, *flags.split(), *argv, "--run-dir", run_dir).report
        first = EventAccumulator(run_dir).Reload().Scalars("charts/SPS")[0]
    return (report["step"] - first.step) / (report["seconds"] - first.step / first.value)


def run_benchmark(name: str, benchmark: Benchmark, rounds: int, device: str, scale: int) -> None:
    baseline_argv = [name, "--env-id", benchmark.env_id, "--device", device]
    baseline_argv += [f"--num-envs={benchmark.baseline_num_envs or benchmark.num_envs}"]
    baseline_argv += [f"--steps={benchmark.steps * benchmark.num_envs}"]
    baseline_argv += [f"--warmup-steps={benchmark.warmup_steps * benchmark.num_envs}"]
    baseline_name = f"{benchmark.baseline} {version(benchmark.baseline)}"
    print(f"{name} against {baseline_name}, on {benchmark.env_id}", flush=True)
    speedups = []
    for _ in range(rounds):
        baseline = measure_command("benchmarks/baselines.py", *baseline_argv)
        if benchmark.flags is None:
            seconds = measure_command(f"{name}.py", "--device", device).wall_seconds
            speedups.append(baseline.wall_seconds / seconds)
            figures = f"{seconds:,.1f} against {baseline.wall_seconds:,.1f} s"
        else:
            longer_benchmark = replace(benchmark, steps=scale * benchmark.steps)
            speed = measure_script(name, longer_benchmark, "--device", device)
            speedups.append(speed / baseline.report["steps_per_second"])
            figures = f"{speed:,.1f} against {baseline.report['steps_per_second']:,.1f} steps/s"
        print(f"  {figures}: {speedups[-1]:.2f}x", flush=True)
    print(f"  median {statistics.median(speedups):.2f}x", flush=True)


def main(
    scripts: Annotated[tuple[str, ...], tyro.conf.Positional] = (),
    rounds: int = 3,
    device: str = "cpu",
    env_id: str | None = None,
    num_envs: int | None = None,
) -> None:
    """Time scripts against their baselines.

    Args:
        scripts: The scripts to time, or ppo_pendulum:mujoco for that preset; by default all.
        rounds: How often each side runs.
        device: cpu or cuda, for both sides.
        env_id: Another environment, for the benchmarks that compare steps per second.
        num_envs: Another number of environments, for the Atari benchmarks; a multiple of 4.
    """
    names = [Path(script).stem for script in scripts] or list(BENCHMARKS)
    if rounds < 1 or not BENCHMARKS.keys() >= set(names):
        print(f"error: expected --rounds >= 1 and scripts in {list(BENCHMARKS)}", file=sys.stderr)
        sys.exit(2)
    print_machine(device)
    for name in names:
        benchmark = BENCHMARKS[name]
        if env_id and benchmark.flags is not None:
            benchmark = replace(benchmark, env_id=env_id)
        if num_envs and name.endswith("atari"):
            steps = max(benchmark.steps * benchmark.num_envs // num_envs, benchmark.warmup_steps)
            benchmark = replace(benchmark, num_envs=num_envs, steps=steps)
        # On a GPU the script is too fast to time over the baseline's steps.
        run_benchmark(name, benchmark, rounds, device, scale=1 if device == "cpu" else 10)


if __name__ == "__main__":
    tyro.cli(main)
