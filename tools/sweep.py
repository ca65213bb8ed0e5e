"""Run scripts over seeds, environments and flag values, on this machine or through Slurm.

    python tools/sweep.py a2c_lunarlander.py --seeds 1 2 3 --out runs/study -- --num-envs 16

Flags after `--` go to every run. Repeat the command to resume the unfinished runs.
"""

import hashlib
import itertools
import json
import re
import shutil
import signal
import sys
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import tyro
from study.jobs import Job, get_flag_names, normalize_flag_name
from study.local import run_locally
from study.messages import UsageError, print_status, print_warning
from study.slurm import run_on_slurm
from tqdm import tqdm

MAX_NAME_BYTES = 255 - len(".json")  # the limit of common file systems, less the longest suffix
PROGRESS_BAR_FORMAT = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"


@dataclass(frozen=True)
class Args:
    """Run every combination, each in a run directory of its own. Flags after -- go to each run."""

    scripts: Annotated[tuple[Path, ...], tyro.conf.Positional]
    """One script, or several to compare, such as the original and your edited copy."""
    out: Path
    """The directory for the run directories and their logs."""
    seeds: tuple[int, ...] = (1,)
    """The seeds to run."""
    env_ids: tuple[str, ...] = ()
    """The environments to run; by default each script's own."""
    vary: Annotated[tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction] = ()
    """Flags and their values, such as learning-rate=1e-3,3e-3 norm-adv=true,false."""
    jobs: int | None = None
    """Concurrent runs; by default one for each GPU, or else for each core. On Slurm, 256."""
    cluster: Literal["auto", "local", "slurm"] = "auto"
    """Where to run; auto is Slurm if this machine has sbatch."""
    slurm: tuple[str, ...] = ()
    """Options for sbatch, such as partition=gpu gpus-per-node=1 cpus-per-task=8 time=240."""


def parse_assignment(text: str, option: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise UsageError(f"{option} {text}: expected name=value")
    return normalize_flag_name(name), value


def split_values(text: str) -> list[str]:
    """Split the values of --vary at commas, except for commas inside a JSON object or array."""
    values = []
    while True:
        text, json_end = text.lstrip(), 0
        if text.startswith(("{", "[")):
            try:
                _, json_end = json.JSONDecoder().raw_decode(text)
            except ValueError as error:
                raise UsageError(
                    f"--vary: invalid JSON in {text} ({error}); put the argument in single quotes"
                ) from error
        suffix, comma, remainder = text[json_end:].partition(",")
        values.append((text[:json_end] + suffix).strip())
        if not comma:
            return values
        text = remainder


def normalize_value(value: str) -> str:
    """Return one spelling for each value, so that 1e-3 and 0.001 name the same run."""
    with suppress(ValueError):
        return f"{float(value):.15g}"
    with suppress(ValueError):
        if isinstance(parsed := json.loads(value), dict):
            items = (f"{key}={normalize_value(str(parsed[key]))}" for key in sorted(parsed))
            return "+".join(items) or "empty"
    return value.strip().lower()


def make_run_name(script: Path, combination: dict[str, str], seed: int) -> str:
    assignments = [f"{flag}={normalize_value(value)}" for flag, value in combination.items()]
    prefix = re.sub(r"[^\w.=+-]", "-", "_".join([script.stem, *assignments])).encode()
    suffix = f"_seed={seed}"
    if len(prefix) + len(suffix) > MAX_NAME_BYTES:
        suffix = f"_{hashlib.sha256(prefix).hexdigest()[:12]}{suffix}"
    return prefix[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def plan_jobs(args: Args, shared_argv: list[str]) -> list[Job]:
    """Return a job for each combination, ordered by seed so that partial results cover the grid."""
    grid = {"env-id": list(args.env_ids)} if args.env_ids else {}
    for text in itertools.chain(*args.vary):
        flag, values_text = parse_assignment(text, "--vary")
        if not all(values := split_values(values_text)):
            raise UsageError(f"--vary {text}: a value is empty")
        grid.setdefault(flag, []).extend(values)
    if conflicts := get_flag_names(shared_argv) & {*grid, "seed", "run-dir"}:
        raise UsageError(f"the sweep sets --{min(conflicts)} for each run; remove it after --")
    if grid.keys() & {"seed", "run-dir"}:
        raise UsageError("use --seeds and --out, not --vary, for seeds and run directories")

    jobs: dict[str, Job] = {}
    combinations = [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]
    for seed, script, combination in itertools.product(args.seeds, args.scripts, combinations):
        flags = [*shared_argv, f"--seed={seed}"]
        for flag, value in combination.items():
            switches = {"true": f"--{flag}", "false": f"--no-{flag}"}
            flags.append(switches.get(value.lower(), f"--{flag}={value}"))
        if (name := make_run_name(script, combination, seed)) in jobs:
            raise UsageError(
                f"two runs would be named {name}; remove the repeated value, or rename one script"
            )
        jobs[name] = Job(script, flags, args.out.expanduser().resolve(), name)
    return list(jobs.values())


def check_removed_flags(job: Job) -> None:
    if "eval-only" not in get_flag_names(job.flags) and (names := job.find_removed_flags()):
        raise UsageError(
            f"{job.run_dir} was started with {', '.join(f'--{name}' for name in names)}, and would"
            " keep the saved value; pass the flag again, delete the run, or choose another --out"
        )


def warn_of_edited_script(job: Job) -> None:
    print_warning(f"{job.name} was trained by a different text of {job.script.name}")


def print_job_result(job: Job) -> bool:
    """Print the score of a job that has ended, or its log's last lines. Return its success."""
    if report := job.get_report():
        score = report["eval_return"]
        print_status(f"done: {job.name}" + ("" if score is None else f", {score:.5g}"))
        return True
    log = job.log_path.read_text(errors="replace") if job.log_path.exists() else ""
    lines = [f"FAILED: {job.name}; see {job.log_path}", *log.splitlines()[-6:], job.scheduler_state]
    print_status("\n    ".join(filter(None, lines)))
    return False


def monitor_jobs(runner: Generator[list[Job]], jobs: list[Job]) -> int:
    """Drive `runner` with a progress bar, and return the number of failed jobs."""
    remaining_jobs, failure_count = set(jobs), 0
    with tqdm(total=len(jobs), bar_format=PROGRESS_BAR_FORMAT, disable=None) as progress_bar:
        for ended_jobs in runner:
            remaining_jobs.difference_update(ended_jobs)
            failure_count += sum(not print_job_result(job) for job in ended_jobs)
            if not progress_bar.disable:
                partial_progress = sum(job.get_progress() for job in remaining_jobs)
                progress = len(jobs) - len(remaining_jobs) + partial_progress
                progress_bar.update(progress - progress_bar.n)
    return failure_count


def run_sweep(args: Args, shared_argv: list[str]) -> int:
    """Run the jobs that are not complete, and return the number that failed."""
    if not args.scripts or not args.seeds or (args.jobs is not None and args.jobs < 1):
        raise UsageError("expected at least one script and one seed, and --jobs of 1 or more")
    for script in args.scripts:
        if not script.is_file():
            raise UsageError(f"the script {script} does not exist")
    sbatch_options = dict(parse_assignment(text, "--slurm") for text in args.slurm)
    jobs = plan_jobs(args, shared_argv)
    for job in jobs:
        check_removed_flags(job)
    pending_jobs = [job for job in jobs if not job.get_report()]
    use_slurm = args.cluster == "slurm" or (args.cluster == "auto" and shutil.which("sbatch"))
    location = "through Slurm" if use_slurm else "here"
    print_status(f"{len(jobs)} runs, {len(pending_jobs)} to do {location}, in {args.out}")
    edited_jobs = [job for job in jobs if job.has_other_script_hash()]
    for job in edited_jobs:
        warn_of_edited_script(job)
    if not pending_jobs:
        return 0

    try:
        jobs[0].log_path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out {args.out}: {error.strerror}; choose another") from error
    if use_slurm:
        runner = run_on_slurm(pending_jobs, args.jobs, sbatch_options)
    else:
        runner = run_locally(pending_jobs, args.jobs)
    with closing(runner):
        failure_count = monitor_jobs(runner, pending_jobs)
    for job in pending_jobs:  # a job reads the script when it starts, perhaps days later
        if job not in edited_jobs and job.has_other_script_hash():
            warn_of_edited_script(job)
    return failure_count


def main(argv: Sequence[str]) -> int:
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = tyro.cli(Args, args=argv[:separator_index])
    try:
        failure_count = run_sweep(args, list(argv[separator_index + 1 :]))
    except (UsageError, OSError) as error:
        print_status(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    if failure_count:
        print_status(f"{failure_count} failed; repeat the command to retry them")
    return 1 if failure_count else 0


def handle_signal(signal_number: int, _frame: object) -> NoReturn:
    print("\nstopping: each run is saving; repeat the command to resume", file=sys.stderr)
    sys.exit(128 + signal_number)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    sys.exit(main(sys.argv[1:]))
