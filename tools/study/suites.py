"""Normalize final scores, and collect the environments on which methods can be compared."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from study.csv_files import read_columns
from study.groups import Environment, Groups, list_labels
from study.messages import UsageError, print_warning
from study.runs import Run, ScoreKind, get_final_scores

ReferenceScores = dict[str, tuple[float, float]]  # (random, reference) by lowercase id
ATARI_ID_PATTERN = re.compile(
    r"(?:ale_py:)?(?P<namespace>ALE/)?(?P<game>\w+?)(?P<variant>NoFrameskip|Deterministic)?"
    r"-v(?P<version>\d+)"
)


@dataclass(frozen=True)
class Suite:
    """Environments under one protocol, on each of which every method has a score."""

    protocol: str
    environments: list[Environment]
    scores: dict[str, list[np.ndarray]]  # by label: normalized scores [runs] for each environment
    runs: dict[str, list[Run]]  # by label: the runs that have a score


def read_reference_scores(path: Path) -> ReferenceScores:
    table = read_columns(path, {"env_id": str, "random": float, "reference": float})
    scores: ReferenceScores = {}
    for line, env_id, random, reference in table.itertuples():
        if reference <= random:
            raise UsageError(
                f"{path}, line {line}: reference ({reference:g}) must exceed random ({random:g})"
            )
        if scores.setdefault(env_id.lower(), (random, reference)) != (random, reference):
            raise UsageError(f"{path}, line {line}: {env_id} already has other scores")
    return scores


@functools.cache
def load_atari_scores() -> ReferenceScores:
    return read_reference_scores(Path(__file__).with_name("atari_scores.csv"))


def parse_atari_id(env_id: str) -> tuple[str, str] | None:
    """Return the lowercase game and the version of one of ale-py's ids, or None for other ids."""
    if not (match := ATARI_ID_PATTERN.fullmatch(env_id)):
        return None
    game, version = match["game"].lower(), match["version"]
    is_legacy_id = game in load_atari_scores() and version in ("0", "4")
    return (game, version) if match["namespace"] or match["variant"] or is_legacy_id else None


def get_protocol(environment: Environment) -> str:
    """Return the name of the suite that `environment` belongs to."""
    if atari_id := parse_atari_id(environment.env_id):
        return f"Atari v{atari_id[1]} {environment.kwargs_json}".strip()
    return "other"


def find_reference_scores(env_id: str, user_scores: ReferenceScores) -> tuple[float, float] | None:
    for name in env_id.lower(), env_id.lower().rpartition(":")[2]:  # with or without `module:`
        if name in user_scores:
            return user_scores[name]
    atari_id = parse_atari_id(env_id)
    return (load_atari_scores() | user_scores).get(atari_id[0]) if atari_id else None


def build_suite(
    protocol: str, groups: Groups, user_scores: ReferenceScores, kind: ScoreKind
) -> Suite:
    labels = list_labels(groups)
    suite = Suite(protocol, [], defaultdict(list), defaultdict(list))
    exclusions = defaultdict(list)
    for environment, runs_by_label in groups.items():
        scores = {label: get_final_scores(runs_by_label.get(label, []), kind) for label in labels}
        if not (bounds := find_reference_scores(environment.env_id, user_scores)):
            exclusions["no reference scores (see --reference-scores)"].append(str(environment))
        elif missing := [label for label in labels if not scores[label].size]:
            exclusions[f"no {kind} score for '{missing[0]}'"].append(str(environment))
        else:
            random, reference = bounds
            suite.environments.append(environment)
            for label, runs in runs_by_label.items():
                suite.scores[label].append((scores[label] - random) / (reference - random))
                suite.runs[label] += [run for run in runs if run.curves[kind].steps.size]
    for reason, names in exclusions.items():
        print_warning(f"the aggregate excludes {', '.join(names)}: {reason}")
    return suite


def build_suites(groups: Groups, user_scores: ReferenceScores, kind: ScoreKind) -> list[Suite]:
    """Return a suite for each protocol that has at least two comparable environments."""
    groups_by_protocol: dict[str, Groups] = defaultdict(dict)
    for environment, runs_by_label in groups.items():
        groups_by_protocol[get_protocol(environment)][environment] = runs_by_label
    if len(groups_by_protocol) > 1:
        print_warning(f"protocols are aggregated separately: {'; '.join(groups_by_protocol)}")
    suites = [
        build_suite(protocol, protocol_groups, user_scores, kind)
        for protocol, protocol_groups in sorted(groups_by_protocol.items())
        if len(protocol_groups) > 1
    ]
    return [suite for suite in suites if len(suite.environments) > 1]
