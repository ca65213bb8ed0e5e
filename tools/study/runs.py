"""Find run directories, and read their settings and scores."""

import json
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from study.csv_files import read_columns
from study.messages import UsageError, print_warning

ScoreKind = Literal["training", "evaluation"]
MAX_FORMAT_VERSION = 2
MAX_DEFAULT_WINDOW = 100
# The behavior of format-1 runs, whose config.json does not have these flags.
FORMAT_1_FLAGS: dict[str, Any] = {
    "env_kwargs": {},
    "episodic_life": True,
    "clip_rewards": True,
    "eval_policy": "greedy",
    "init_from": None,
}


@dataclass(frozen=True)
class Curve:
    """Scores at increasing steps. It is empty until the run has a score."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class Run:
    directory: Path
    script: str
    script_hashes: tuple[str, ...]
    flags: dict[str, Any]
    schedule_lengths: tuple[int, ...]  # each total_timesteps that the run has trained under
    curves: dict[ScoreKind, Curve]

    @property
    def final_step(self) -> int:
        return int(max(curve.steps.max(initial=0) for curve in self.curves.values()))


def get_final_scores(runs: Iterable[Run], kind: ScoreKind) -> np.ndarray:
    """Return the latest score of each run that has one."""
    return np.array([run.curves[kind].scores[-1] for run in runs if run.curves[kind].scores.size])


def read_training_curve(path: Path, window: int | None) -> Curve:
    """Return the mean return of the latest `window` episodes, at each step where one ended."""
    columns = {"step": int, "seconds": float, "return": float}
    episodes = read_columns(path, columns, is_log=True).sort_values(["step", "seconds"])
    steps = episodes["step"].to_numpy()
    if window is None:  # the episodes of the last tenth of the steps
        window = int(np.clip(np.sum(steps > 0.9 * steps.max(initial=0)), 1, MAX_DEFAULT_WINDOW))
    # Episodes that end at the same step have no order, so each counts as their mean.
    returns = episodes.groupby("step")["return"].transform("mean")
    scores = returns.rolling(window, min_periods=1).mean().to_numpy()
    is_last_at_step = np.diff(steps, append=np.inf) > 0
    seconds = episodes["seconds"].to_numpy()
    return Curve(steps[is_last_at_step], seconds[is_last_at_step], scores[is_last_at_step])


def iter_events(path: Path) -> Iterator[Event]:
    """Yield a TensorBoard file's events, up to the first incomplete record.

    TensorBoard's own reader computes checksums in pure Python, which takes seconds for each run.
    A record is a uint64 length, a 4-byte checksum, the payload and another 4-byte checksum.
    """
    data, offset = path.read_bytes(), 0
    while offset + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        if offset + length + 16 > len(data):
            return
        yield Event.FromString(data[offset + 12 : offset + 12 + length])
        offset += length + 16


def read_tensorboard_evaluations(directory: Path) -> dict[float, float]:
    """Return `eval/return` by step, without the points that a resume purged."""
    scores: dict[float, float] = {}
    for path in sorted(directory.glob("events.out.tfevents.*")):
        try:
            for event in iter_events(path):
                if event.session_log.status == SessionLog.START:
                    scores = {step: score for step, score in scores.items() if step < event.step}
                for value in event.summary.value:
                    if value.tag == "eval/return":
                        scores[event.step] = value.simple_value
        except DecodeError:
            print_warning(f"{path} is corrupt; evaluations in the rest of it are ignored")
    return scores


def read_evaluation_curve(directory: Path, training: Curve, include_history: bool) -> Curve:
    """Return each evaluation's mean return. Those from format 1 are only in TensorBoard."""
    scores: dict[float, float] = {}
    if (path := directory / "evaluations.csv").exists():
        episodes = read_columns(path, {"step": int, "return": float}, is_log=True)
        scores = episodes.groupby("step")["return"].mean().to_dict()
    if include_history or not scores:
        first_step = min(scores, default=np.inf)
        history = read_tensorboard_evaluations(directory)
        scores |= {step: score for step, score in history.items() if step < first_step}
    series = pd.Series(scores, dtype=float).sort_index()
    steps = series.index.to_numpy(float)
    seconds = np.full_like(steps, np.nan)
    if training.steps.size:  # evaluations record no time: interpolate the seconds per step
        seconds_per_step = training.seconds / training.steps.clip(min=1)
        seconds = steps * np.interp(steps, training.steps, seconds_per_step)
    return Curve(steps, seconds, series.to_numpy())


def read_run(directory: Path, window: int | None, include_history: bool) -> Run:
    path = directory / "config.json"
    try:
        config = json.loads(path.read_bytes())
        flags = FORMAT_1_FLAGS | config["args"] | {"env_id": config["args"]["env_id"]}
        script, script_hashes = config["script"], tuple(config.get("script_sha256", ()))
        schedule_lengths = tuple(config.get("total_timesteps_history", ()))
        if config.get("format", 1) > MAX_FORMAT_VERSION:
            raise UsageError(f"{path} has format {config['format']}; update the tools")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {path} ({type(error).__name__}: {error})") from error
    training = read_training_curve(directory / "episodes.csv", window)
    evaluation = read_evaluation_curve(directory, training, include_history)
    curves: dict[ScoreKind, Curve] = {"training": training, "evaluation": evaluation}
    return Run(directory, script, script_hashes, flags, schedule_lengths, curves)


def iter_run_directories(root: Path) -> Iterator[Path]:
    """Yield the resolved run directories under `root`, following symbolic links."""
    visited = set()
    walk = os.walk(root, onerror=lambda error: print_warning(str(error)), followlinks=True)
    for name, subdirectory_names, file_names in walk:
        if (directory := Path(name).resolve()) in visited:
            subdirectory_names.clear()
            continue
        visited.add(directory)
        for path in (Path(name, file_name) for file_name in file_names):
            if not path.exists() and path.is_symlink():
                print_warning(f"{path} is a broken symbolic link")
        if "episodes.csv" in file_names:
            yield directory


def load_runs(roots: Iterable[Path], window: int | None, include_history: bool) -> list[Run]:
    """Return the runs under `roots` that have a training or an evaluation score."""
    directories = set()
    for root in map(Path.expanduser, roots):
        if not (root.is_dir() and (found := set(iter_run_directories(root)))):
            raise UsageError(f"there is no run directory in {root}")
        directories |= found
    runs = []
    for directory in sorted(directories):
        run = read_run(directory, window, include_history)
        if not run.curves["training"].steps.size:
            print_warning(f"{directory} has no training score, because no episode has ended")
        if any(curve.steps.size for curve in run.curves.values()):
            runs.append(run)
    if not runs:
        raise UsageError("no run has a training episode or an evaluation yet")
    return runs
