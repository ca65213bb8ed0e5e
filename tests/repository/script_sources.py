"""Read the scripts as text, and copy the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

from support import ROOT

SCRIPT_PATHS = sorted(ROOT.glob("*.py"))


def read_source(script):
    return Path(script.__file__).read_text(encoding="utf-8")


def remove_run_support(source):
    algorithm, _ = re.split(r"^# Run support\b", source, flags=re.MULTILINE)
    return algorithm


def copy_checkout(destination):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "dist", "*.egg-info")
    return shutil.copytree(ROOT, destination, ignore=ignored)


def run_command(*argv, **options):
    """Return the standard output of a command that must succeed."""
    process = subprocess.run(argv, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
