"""Time what users wait for besides training.

    python benchmarks/latency.py

Run nothing else on the machine meanwhile.
"""

import tempfile

from runner import ROOT, Measurement, measure_command, print_machine


def measure_latencies(script: str, run_dir: str) -> dict[str, float]:
    """Return each command's wall time in seconds, less the time that it spent training."""

    def run_script(flags: str, expected_status: int = 0) -> Measurement:
        argv = "--run-dir", run_dir, *flags.split()
        return measure_command(script, *argv, expected_status=expected_status)

    latencies = {"help": run_script("--help").wall_seconds}
    latencies["error"] = run_script("--num-envs 0", expected_status=2).wall_seconds
    seconds, first = run_script("--stop-at 1 --eval-episodes 0")
    latencies["start and save"] = seconds - first["seconds"]
    seconds, second = run_script(f"--stop-at {first['step'] + 1}")
    latencies["resume and save"] = seconds - (second["seconds"] - first["seconds"])
    latencies["evaluate"] = run_script("--eval-only").wall_seconds
    latencies["video"] = run_script("--eval-only --eval-episodes 0 --capture-video").wall_seconds
    return latencies


def main() -> None:
    print_machine()
    for path in sorted(ROOT.glob("*.py")):
        with tempfile.TemporaryDirectory() as run_dir:
            latencies = measure_latencies(path.name, run_dir)
        figures = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in latencies.items())
        print(f"{path.name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
