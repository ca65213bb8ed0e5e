"""tools/sweep.py through Slurm: against stand-in programs, and with `-m slurm` a real cluster."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sweep
from sweep_support import OUTPUT_DIRECTORY, build_argv, start_sweep_process, wait_until

RUN_DIR = OUTPUT_DIRECTORY / "fake_seed=1"
# Each call prints and removes the first line of `states`. RUN executes the submitted batch script.
FAKE_SQUEUE = """
state=$(head -n 1 states); tail -n +2 states > remaining; mv remaining states
case $state in
    RUN) SLURM_JOB_ID=7 SLURM_NTASKS=1 bash batch_script >&2; echo 7 COMPLETED ;;
    ERROR) echo Socket timed out >&2; exit 1 ;;
    PURGED) echo 6 RUNNING ;;
    '') echo 7 FAILED; touch polled_after_final_state ;;
    *) echo 7 $state ;;
esac
"""
FAKE_PROGRAMS = {
    "sbatch": 'cp "$1" batch_script; echo Submitted batch job 7',
    "srun": f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"',
    "squeue": FAKE_SQUEUE,
    "scancel": 'echo "$@" > cancelled',
}


@pytest.fixture
def fake_slurm(monkeypatch):
    Path("bin").mkdir()
    for name, source in FAKE_PROGRAMS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{source}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    monkeypatch.setattr("time.sleep", lambda _: None)


def test_sweep_waits_through_nonfinal_states(fake_slurm, capsys):
    states = "PENDING CONFIGURING SUSPENDED ERROR STOPPED COMPLETING REQUEUE_HOLD RUNNING RUN"
    Path("states").write_text("\n".join(states.split()))
    assert sweep.main(build_argv("--slurm partition=gpu time=30", cluster="auto")) == 0
    stderr = capsys.readouterr().err
    assert "done: fake_seed=1" in stderr
    assert "Socket timed out" in stderr
    lines = Path("batch_script").read_text().splitlines()
    assert {"#SBATCH --partition=gpu", "#SBATCH --time=30"} <= set(lines)
    assert not Path("cancelled").exists()


@pytest.mark.parametrize("state", ["PREEMPTED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED", "PURGED"])
def test_final_state_ends_wait_and_is_reported(state, fake_slurm, capsys):
    Path("states").write_text(f"RUNNING\n{state}\n")
    assert sweep.main(build_argv(cluster="slurm")) == 1
    expected = "no longer in the queue" if state == "PURGED" else state
    assert f"Slurm job 7: {expected}" in capsys.readouterr().err
    assert not Path("polled_after_final_state").exists()


@pytest.mark.parametrize("option", ["time=4:00:00", "time=0", "clusters=other"])
def test_unsupported_option_is_rejected(option, fake_slurm, capsys):
    assert sweep.main(build_argv(f"--slurm {option}", cluster="slurm")) == 2
    assert f"--slurm {option.partition('=')[0]}" in capsys.readouterr().err
    assert not Path("batch_script").exists()


def test_missing_slurm_is_a_usage_error(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert sweep.main(build_argv(cluster="slurm")) == 2
    assert "sbatch is not on PATH" in capsys.readouterr().err


def run_command(command):
    return subprocess.check_output(command.split(), text=True).strip()


def count_launches():
    return (OUTPUT_DIRECTORY / "logs" / "fake_seed=1.log").read_text().count("training from")


def wait_for_job_start():
    wait_until((RUN_DIR / "started").exists)
    return run_command("squeue --me --noheader --states=RUNNING --format=%i")


def preempt_jobs():
    run_command("sbatch --wait --partition=urgent --exclusive --wrap=true")


@pytest.mark.slurm
class TestRealCluster:
    """Needs an idle one-node cluster that you administer; docs/studies.md has its settings."""

    @pytest.fixture(autouse=True)
    def block_training(self, pytestconfig):
        if pytestconfig.getoption("markexpr") != "slurm":
            pytest.skip("submits jobs to Slurm; pass -m slurm")
        wait_until(lambda: not run_command("squeue --me --noheader"))
        Path("block").touch()

    def test_job_array_reports_each_result(self, capsys):
        Path("block").unlink()
        assert sweep.main(build_argv("--seeds 1 2 --vary gamma=0.5,7", cluster="auto")) == 1
        stderr = capsys.readouterr().err
        assert stderr.count("done: fake_gamma=0.5") == stderr.count("FAILED: fake_gamma=7") == 2

    def test_invalid_partition_is_a_usage_error(self, capsys):
        assert sweep.main(build_argv("--slurm partition=missing", cluster="slurm")) == 2
        assert "invalid partition" in capsys.readouterr().err

    def test_suspended_job_completes(self):
        with start_sweep_process(build_argv(cluster="slurm")) as process:
            job_id = wait_for_job_start()
            run_command(f"scontrol suspend {job_id}")
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(timeout=10)
            run_command(f"scontrol resume {job_id}")
            Path("block").unlink()
            assert "done: fake_seed=1" in process.communicate(timeout=200)[1]

    @pytest.mark.parametrize("cause", ["time limit", "preemption"])
    def test_requeued_job_resumes(self, cause):
        flags = "--slurm time=1" if cause == "time limit" else ""
        with start_sweep_process(build_argv(flags, cluster="slurm")) as process:
            wait_for_job_start()
            if cause == "preemption":
                preempt_jobs()
            wait_until(lambda: count_launches() > 1)
            Path("block").unlink()
            assert "done: fake_seed=1" in process.communicate(timeout=200)[1]
        assert "from step 50" in (OUTPUT_DIRECTORY / "logs" / "fake_seed=1.log").read_text()

    def test_preempted_job_without_requeue_is_reported(self):
        argv = build_argv("--slurm partition=cancel", cluster="slurm")
        with start_sweep_process(argv) as process:
            wait_for_job_start()
            preempt_jobs()
            assert ": PREEMPTED" in process.communicate(timeout=200)[1]
        assert (process.returncode, (RUN_DIR / "agent.pt").read_text()) == (1, "50")

    def test_interrupt_cancels_jobs_which_save(self):
        with start_sweep_process(build_argv("--seeds 1 2 3 --jobs 1", cluster="slurm")) as process:
            wait_for_job_start()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=200) == 130
        wait_until(lambda: not run_command("squeue --me --noheader"))
        assert [path.read_text() for path in OUTPUT_DIRECTORY.glob("*/agent.pt")] == ["50"]
