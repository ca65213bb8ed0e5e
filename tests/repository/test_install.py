"""Each way of installing gives scripts that work outside the checkout."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import uv
from registry import SCRIPTS
from script_sources import copy_checkout, run_command
from support import build_argv, make_smoke_flags

pytestmark = pytest.mark.slow


def run_uv(*argv):
    return run_command(uv.find_uv_bin(), *argv)


def assert_trains(script, *command):
    argv = build_argv(make_smoke_flags(script, env_id=None, run_dir=f"runs/{script.__name__}"))
    assert json.loads(run_command(*command, *argv))["step"] == 96
    assert Path("runs", script.__name__, "agent.pt").is_file()


def build_wheel(source):
    run_uv("build", "--wheel", "--python", sys.executable, "--out-dir", "dist", source)
    (wheel,) = Path("dist").glob("*.whl")
    return wheel


def create_git_url(source):
    identity = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for command in "init", "add .", f"{identity} commit -m test":
        run_command("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("make_package", [build_wheel, create_git_url], ids=["wheel", "git"])
def test_installed_scripts_train_with_only_the_declared_dependencies(make_package, tmp_path):
    source = copy_checkout(tmp_path / "source")
    run_uv("venv", "--python", sys.executable, "venv")
    python = tmp_path / "venv/bin/python"
    run_uv("pip", "install", "--python", python, make_package(source))
    shutil.rmtree(source)
    for script in SCRIPTS:
        assert_trains(script, python, "-I", "-m", script.__name__)
    shutil.rmtree("venv")  # several GB where uv cannot link to its cache


def test_uv_runs_a_lone_copy_from_its_header(script):
    shutil.copy(script.__file__, "my_copy.py")
    # --isolated keeps the environment temporary, and ignores the one that runs these tests.
    command = "run", "--isolated", "--python", sys._base_executable, "my_copy.py"
    assert_trains(script, uv.find_uv_bin(), *command)
