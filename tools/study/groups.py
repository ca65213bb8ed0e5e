"""Group runs by environment and method. A method is a script's text with its settings."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from study.messages import UsageError, print_warning
from study.runs import Run

# Flags that are not part of a method: they identify the run or do not affect its expected scores.
NON_METHOD_FLAGS = {
    "seed", "env_id", "env_kwargs",
    "eval_episodes", "eval_every", "log_every", "save_every", "capture_video",
}  # fmt: skip
HASH_KEY = "script_sha256"
MAX_STEP_RATIO = 1.1  # runs whose final steps are within this ratio count as equally long

Method = dict[str, Any]


@dataclass(frozen=True, order=True)
class Environment:
    env_id: str
    kwargs_json: str  # empty without --env-kwargs

    def __str__(self) -> str:
        return f"{self.env_id} {self.kwargs_json}".strip()


Groups = dict[Environment, dict[str, list[Run]]]  # by environment, then by the method's label


def get_environment(run: Run) -> Environment:
    kwargs = run.flags["env_kwargs"]
    return Environment(run.flags["env_id"], json.dumps(kwargs, sort_keys=True) if kwargs else "")


def get_method(run: Run) -> Method:
    method = {name: value for name, value in run.flags.items() if name not in NON_METHOD_FLAGS}
    if len(run.schedule_lengths) > 1:  # a stretched schedule differs from one of the final length
        method["total_timesteps"] = " then ".join(map(str, run.schedule_lengths))
    script_hash = "+".join(digest[:8] for digest in run.script_hashes)
    return method | {"script": run.script, HASH_KEY: script_hash or "unknown"}


def get_methods(runs: list[Run], ignored_names: Iterable[str]) -> list[Method]:
    """Return each run's method, without the settings named by --ignore."""
    methods = [get_method(run) for run in runs]
    known_names = NON_METHOD_FLAGS.union(*methods)
    for text in ignored_names:
        if (name := text.strip().lower().replace("-", "_")) not in known_names:
            raise UsageError(f"--ignore {text}: no run has this setting")
        if name in ("seed", "env_id", "env_kwargs", "script"):
            raise UsageError(f"--ignore {text}: this setting identifies a run")
        for method in methods:
            method.pop(name, None)
    # A format-1 run has no hash. It joins the runs with its settings if those have only one.
    for run, method in zip(runs, methods, strict=True):
        if method.get(HASH_KEY) == "unknown":
            matches = (other for other in methods if other | {HASH_KEY: "unknown"} == method)
            if len(hashes := {other[HASH_KEY] for other in matches} - {"unknown"}) == 1:
                method[HASH_KEY] = hashes.pop()
                print_warning(
                    f"{run.directory} has no script hash, and is pooled with the runs of"
                    f" script-sha256={method[HASH_KEY]}"
                )
    return methods


def make_labels(methods: list[Method]) -> list[str]:
    """Return a unique label for each distinct method, from the settings that distinguish it."""
    has_several_scripts = len({method["script"] for method in methods}) > 1
    labels: list[str] = []
    for method in methods:
        same_script = [other for other in methods if other["script"] == method["script"]]
        # A preset's name stands for its flag values, so flags are compared within a preset.
        same_preset = [
            other for other in same_script if other.get("preset") == method.get("preset")
        ]
        parts = []
        for name in sorted({name for other in same_script for name in other}):
            compared = same_script if name in ("preset", HASH_KEY) else same_preset
            value = method.get(name, "unset")
            if any(other.get(name, "unset") != value for other in compared):
                parts.append(f"{name.replace('_', '-')}={value}")
        if has_several_scripts or not parts:
            parts.insert(0, Path(method["script"]).stem)
        label = ", ".join(parts)
        labels.append(f"{label} #{len(labels) + 1}" if label in labels else label)
    return labels


def drop_duplicate_seeds(runs: list[Run]) -> list[Run]:
    """Keep the longest run of each seed, because runs with one seed are not independent."""
    runs_by_seed: dict[Any, Run] = {}
    for run in sorted(
        runs, key=lambda run: (-run.final_step, not run.curves["evaluation"].steps.size)
    ):
        kept = runs_by_seed.setdefault(run.flags.get("seed", run.directory), run)
        if kept is not run:
            print_warning(f"{run.directory} is excluded: it repeats the seed of {kept.directory}")
    return sorted(runs_by_seed.values(), key=lambda run: run.directory)


def warn_of_unequal_training(runs: list[Run], group_name: str) -> None:
    final_steps = [run.final_step for run in runs]
    if max(final_steps) > MAX_STEP_RATIO * min(final_steps):
        print_warning(
            f"{group_name} pools scores from steps {min(final_steps):,} to {max(final_steps):,}"
        )
    for run in runs:
        steps = run.curves["evaluation"].steps
        if steps.size and steps[-1] < run.final_step:
            print_warning(
                f"{run.directory} has trained to step {run.final_step:,}, but its evaluation score"
                f" is from step {steps[-1]:,.0f}"
            )


def group_runs(runs: list[Run], ignored_names: Iterable[str] = ()) -> Groups:
    methods = get_methods(runs, ignored_names)
    distinct_methods: list[Method] = []
    for method in methods:
        if method not in distinct_methods:
            distinct_methods.append(method)
    labels = make_labels(distinct_methods)
    if any("script-sha256=" in label for label in labels):
        print_warning(
            "runs of different texts of one script are kept apart; if the edits do not affect"
            " results, pass --ignore script-sha256"
        )
    members = defaultdict(list)
    for run, method in zip(runs, methods, strict=True):
        members[get_environment(run), labels[distinct_methods.index(method)]].append(run)
    groups: Groups = {}
    for environment, label in sorted(members):
        unique_runs = drop_duplicate_seeds(members[environment, label])
        warn_of_unequal_training(unique_runs, f"'{label}' on {environment}")
        groups.setdefault(environment, {})[label] = unique_runs
    return groups


def list_labels(groups: Groups) -> list[str]:
    return sorted({label for runs_by_label in groups.values() for label in runs_by_label})
