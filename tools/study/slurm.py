"""Run a sweep's jobs as a Slurm job array."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass

import cloudpickle
import submitit

import study
from study.jobs import Job
from study.messages import UsageError, print_warning

# From JOB STATE CODES in `man squeue`. A job in any other state, such as SUSPENDED, may run again.
# A preempted job that Slurm requeues is PENDING in squeue, although sacct lists it as PREEMPTED.
FINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
MAX_POLL_INTERVAL_SECONDS = 60


@dataclass
class SlurmTask:
    """The callable that submitit runs on a compute node."""

    job: Job

    def __call__(self) -> None:
        # Slurm announces the time limit with SIGUSR2, which is for submitit and would kill the
        # script. A child process inherits SIG_IGN.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self.job.start_process()
        signal.signal(signal.SIGUSR2, handler)
        if self.job.wait_for_exit() in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(600)  # preempted: Slurm kills the job, and requeues only unfinished jobs

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Let the script save. submitit calls this on SIGUSR2, then requeues the job."""
        self.job.terminate_process()
        if self.job.process:
            with suppress(ChildProcessError):  # the interrupted `wait_for_exit` holds Popen's lock
                os.waitpid(self.job.process.pid, 0)
        self.job.process = None
        return submitit.helpers.DelayedSubmission(self)


def query_job_states() -> dict[str, str] | None:
    """Return the state of each of this user's jobs by id, or None if squeue fails.

    submitit's own `done()` treats SUSPENDED as final and PREEMPTED as not final.
    """
    command = ["squeue", "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i %T"]
    # SQUEUE_PARTITION and similar variables would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        print_warning(f"squeue failed and will be retried: {process.stderr.strip()}")
        return None
    return dict(line.split() for line in process.stdout.splitlines())


def submit_jobs(
    jobs: list[Job], max_parallel_jobs: int | None, sbatch_options: dict[str, str]
) -> list[submitit.Job[None]]:
    options = dict(sbatch_options)
    if not (minutes := options.pop("time", "240")).isdecimal() or not int(minutes):
        raise UsageError(f"--slurm time={minutes}: expected a positive number of minutes")
    if "clusters" in options:
        raise UsageError("--slurm clusters: the sweep can track jobs only on the default cluster")
    for program in "sbatch", "srun", "squeue", "scancel":
        if not shutil.which(program):
            raise UsageError(f"{program} is not on PATH; load Slurm, or use --cluster local")
    cloudpickle.register_pickle_by_value(study)  # tools/ is not on the compute node's sys.path
    executor = submitit.SlurmExecutor(jobs[0].log_path.parent / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name=jobs[0].run_dir.parent.name,
        time=int(minutes),
        array_parallelism=max_parallel_jobs or 256,
        signal_delay_s=min(300, 30 * int(minutes)),  # time to save a full replay buffer
        additional_parameters=options,
    )
    try:
        return executor.submit_array([SlurmTask(job) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        message = f"sbatch rejected the jobs; check --slurm, or use --cluster local\n{error}"
        raise UsageError(message) from error


def run_on_slurm(
    jobs: list[Job], max_parallel_jobs: int | None, sbatch_options: dict[str, str]
) -> Generator[list[Job]]:
    """Submit one job array. Yields the jobs that have just ended, once a second."""
    active = dict(zip(jobs, submit_jobs(jobs, max_parallel_jobs, sbatch_options), strict=True))
    next_poll_second = 0
    try:
        for second in itertools.count():
            time.sleep(1)
            ended = [job for job in active if active[job].paths.result_pickle.exists()]
            if second >= next_poll_second:  # back off, to limit the load on the controller
                next_poll_second = second + min(2 + second // 10, MAX_POLL_INTERVAL_SECONDS)
                if (states := query_job_states()) is not None:
                    for job in active.keys() - ended:
                        state = states.get(active[job].job_id)  # Slurm purges finished jobs
                        if state is None or state in FINAL_STATES:
                            job.scheduler_state = f"Slurm job {active[job].job_id}"
                            job.scheduler_state += f": {state or 'no longer in the queue'}"
                            ended.append(job)
            for job in ended:
                del active[job]
            yield ended
            if not active:
                return
    finally:
        if active:
            subprocess.run(["scancel", *(submission.job_id for submission in active.values())])
