"""Time an Atari script's `--preset fast` to the score that its baseline has at 1M steps.

    pip install ".[peers]"
    python benchmarks/time_to_score.py rainbow_atari --games MsPacman Pong --out runs/fast

The baseline's time is for 1M steps with its own settings, at the speed that it shows on the same
game. Run nothing else on the machine meanwhile.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import tyro
from runner import build_command, measure_command, print_machine

Game = Literal["Breakout", "Pong", "MsPacman", "SpaceInvaders"]


class Baseline(NamedTuple):
    library: str
    argv: str  # of baselines.py
    scores: dict[Game, float]  # at 1M steps; Rainbow's on Pong is a chosen threshold


BASELINES = {
    "ppo_atari": Baseline(
        "Stable-Baselines3",
        "ppo_atari --steps 8192",
        {"Breakout": 20, "Pong": 0, "MsPacman": 720, "SpaceInvaders": 385},
    ),
    "rainbow_atari": Baseline(
        "Tianshou",
        "rainbow_atari:fast --num-envs 10 --warmup-steps 200 --steps 2000",
        {"Breakout": 72, "Pong": 15, "MsPacman": 1444, "SpaceInvaders": 518},
    ),
}


def find_step_at_score(episodes: str, target: float) -> int | None:
    """Return the first step in episodes.csv's text at which the last 100 games average `target`."""
    rows = [line.split(",") for line in episodes.split("\n")[1:-1]]  # the last may be half written
    returns = [float(row[2]) for row in rows]
    for end in range(100, len(rows) + 1):
        if sum(returns[end - 100 : end]) >= 100 * target:
            return int(rows[end - 1][0])
    return None


def measure_time_to_score(
    script: str, flags: list[str], run_dir: Path, target: float
) -> tuple[float, int | None]:
    """Return the process's wall time, and the step that reached `target`, or None."""
    command = build_command(f"{script}.py", *flags, f"--run-dir={run_dir}")
    start_time, step, log_path = time.perf_counter(), None, run_dir / "episodes.csv"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while step is None and process.poll() is None:
            time.sleep(1)
            step = find_step_at_score(log_path.read_text(), target) if log_path.exists() else None
        seconds = time.perf_counter() - start_time
        process.terminate()
    return seconds, step


def main(
    script: Annotated[Literal["ppo_atari", "rainbow_atari"], tyro.conf.Positional] = "ppo_atari",
    *,
    out: Path,
    games: tuple[Game, ...] = ("MsPacman", "SpaceInvaders"),
    seeds: tuple[int, ...] = (1, 2),
) -> None:
    """Time the fast preset to a score on the CPU.

    Args:
        script: The script to time.
        out: A new directory for the run directories. Each run can be resumed afterwards.
        games: The games to play, without sticky actions.
        seeds: The seeds to run on each game.
    """
    if out.exists():
        print(f"error: --out {out} exists; choose a new directory", file=sys.stderr)
        sys.exit(2)
    print_machine()
    baseline, speedups = BASELINES[script], []
    for game in dict.fromkeys(games):
        env_id, target = f"{game}NoFrameskip-v4", baseline.scores[game]
        baseline_argv = *baseline.argv.split(), "--env-id", env_id
        report = measure_command("benchmarks/baselines.py", *baseline_argv).report
        baseline_seconds = 1e6 / report["steps_per_second"]
        duration = f"{baseline.library} needs {baseline_seconds:,.0f} s"
        print(f"{game} to {target}; {duration}", flush=True)
        for seed in dict.fromkeys(seeds):
            flags = ["--preset=fast", "--device=cpu", f"--env-id={env_id}", f"--seed={seed}"]
            seconds, step = measure_time_to_score(script, flags, out / f"{game}-{seed}", target)
            speedups.append(baseline_seconds / seconds if step else 0)
            outcome = f"at step {step:,}: {speedups[-1]:.1f}x" if step else "and never reached it"
            print(f"  seed {seed}: {seconds:,.0f} s, {outcome}", flush=True)
    print(f"median {statistics.median(speedups):.1f}x")


if __name__ == "__main__":
    tyro.cli(main)
