"""Helpers for the tests of tools/plot.py: synthetic run directories, and the printed table."""

import csv
import json
import zlib
from pathlib import Path

import plot


def make_run(name, returns, evaluations=None, config=None, **flags):
    """Write a run with an episode every 100 steps. `evaluations` maps a step to its returns."""
    directory = Path("study", name)
    directory.mkdir(parents=True)
    defaults = {"env_id": "Task-v0", "seed": zlib.crc32(name.encode()), "gamma": 0.9}
    header = {"script": "ppo.py", "format": 1 if evaluations is None else 2}
    header |= {"args": defaults | {"log_every": len(name)} | flags}
    (directory / "config.json").write_text(json.dumps(header | (config or {})))
    rows = [f"{100 * i},{i / 2},{score},100\n" for i, score in enumerate(returns, 1)]
    (directory / "episodes.csv").write_text("step,seconds,return,length\n" + "".join(rows))
    if evaluations is not None:
        rows = [f"{step},{score},100,0\n" for step in evaluations for score in evaluations[step]]
        (directory / "evaluations.csv").write_text("step,return,length,truncated\n" + "".join(rows))
    return directory


def run_plot_table(capsys, columns, *argv, table="csv"):
    """Return the cells of `columns`, a comma-separated list, and the standard error."""
    exit_status = plot.main(["study", *argv, "--table", table])
    stdout, stderr = capsys.readouterr()
    assert exit_status == 0, stderr
    rows = csv.DictReader(stdout.splitlines())
    return [tuple(row[name] for name in columns.split(",")) for row in rows], stderr
