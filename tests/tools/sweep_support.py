"""Helpers for the tests of tools/sweep.py."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import sweep

OUTPUT_DIRECTORY = Path("my study, 100%")


def build_argv(sweep_flags="", shared_flags="", script="fake.py", cluster="local"):
    if not Path("fake.py").exists():
        shutil.copy(Path(__file__).with_name("fake_script.py"), "fake.py")
    argv = [script, "--out", str(OUTPUT_DIRECTORY), "--cluster", cluster, *sweep_flags.split()]
    return [*argv, "--", *shared_flags.split()]


def wait_until(predicate, timeout_seconds=200):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


@contextmanager
def start_sweep_process(argv):
    """Yield the sweep as a child process in its own process group, and interrupt it on exit."""
    command = [sys.executable, sweep.__file__, *argv]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
