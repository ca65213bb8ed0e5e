"""Files that a script must not overwrite, trust or execute."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from contract_support import (
    RUN_DIR,
    call_at_step,
    call_in_env_step,
    delete_checkpoints,
    get_steps,
    make_raiser,
    on_each_family,
    on_one_script,
    open_run,
    read_config,
    read_evaluations,
    resume_run,
)
from registry import SCRIPTS
from support import (
    get_probe_env_id,
    invoke_main,
    is_deep_equal,
    load_checkpoint,
    load_weights,
    read_episodes,
    read_scalars,
    run_smoke_training,
    snapshot_directory,
)

pytestmark = pytest.mark.usefixtures("fake_emulator")


@on_each_family
def test_foreign_files_are_never_overwritten(script, tmp_path):
    RUN_DIR.mkdir()
    for name in "notes.txt", "config.json":
        (RUN_DIR / name).write_text('{"mine": true}')
        snapshot = snapshot_directory(tmp_path)
        run_smoke_training(script, RUN_DIR).assert_usage_error(RUN_DIR, "config.json")
        run_smoke_training(script, RUN_DIR / name).assert_usage_error("--run-dir")
        run_smoke_training(script, RUN_DIR / name / "inside").assert_usage_error("--run-dir")
        assert snapshot_directory(tmp_path) == snapshot


@on_each_family
@pytest.mark.parametrize("stop_at", [48, 96])
def test_run_with_deleted_checkpoints_is_not_overwritten(script, stop_at):
    run_smoke_training(script, RUN_DIR, stop_at=stop_at)
    delete_checkpoints()
    snapshot = snapshot_directory(RUN_DIR)
    resume_run(script).assert_usage_error(RUN_DIR, "checkpoint.pt")
    run_smoke_training(script, RUN_DIR, seed=2).assert_usage_error(RUN_DIR, "checkpoint.pt")
    assert snapshot_directory(RUN_DIR) == snapshot


@on_one_script
@pytest.mark.parametrize("has_agent_pt", [True, False])
@pytest.mark.parametrize("flags", [{"gamma": 0.5}, {"seed": 2}, {"total_timesteps": 48}], ids=str)
def test_edited_config_is_refused(script, flags, has_agent_pt):
    run_smoke_training(script, RUN_DIR, stop_at=32)
    config = read_config()
    config["args"] |= flags
    (RUN_DIR / "config.json").write_text(json.dumps(config))
    if not has_agent_pt:
        (RUN_DIR / "agent.pt").unlink()
    snapshot = snapshot_directory(RUN_DIR)
    resume_run(script).assert_usage_error("config.json", next(iter(flags)).replace("_", "-"))
    assert snapshot_directory(RUN_DIR) == snapshot


@on_each_family
def test_damaged_files_are_named_and_unchanged(script):
    run_smoke_training(script, RUN_DIR, stop_at=32)
    snapshot, config = snapshot_directory(RUN_DIR), read_config()

    def make_modified_config(**changes):
        return json.dumps(config | changes).encode()

    other_name = next(other.SCRIPT_NAME for other in SCRIPTS if other is not script)
    checkpoint = bytearray(snapshot[RUN_DIR / "checkpoint.pt"])
    tensor_bytes = max(load_weights(RUN_DIR).values(), key=torch.numel).numpy().tobytes()
    checkpoint[checkpoint.index(tensor_bytes) + 5] ^= 1
    for name, data, substring in [
        ("config.json", b"{", "damaged"),
        ("config.json", b"[]", "damaged"),
        ("config.json", make_modified_config(format=config["format"] + 1), "newer"),
        ("config.json", make_modified_config(script=other_name), other_name),
        ("checkpoint.pt", snapshot[RUN_DIR / "checkpoint.pt"][:-100], "damaged"),
        ("checkpoint.pt", bytes(checkpoint), "damaged"),
        ("agent.pt", b"", "damaged"),
    ]:
        (RUN_DIR / name).write_bytes(data)
        resume_run(script).assert_usage_error(name, substring)
        assert snapshot_directory(RUN_DIR) == snapshot | {RUN_DIR / name: data}
        (RUN_DIR / name).write_bytes(snapshot[RUN_DIR / name])
    (RUN_DIR / "checkpoint.pt").unlink()
    resume_run(script).assert_usage_error("checkpoint.pt", "missing")


@on_one_script
def test_unreadable_file_is_not_reported_as_damaged(script, monkeypatch):
    run_smoke_training(script, RUN_DIR, stop_at=16)
    monkeypatch.setattr(torch, "load", make_raiser(PermissionError(13, "Permission denied")))
    result = resume_run(script)
    assert result.exit_code == 1
    assert "Permission denied" in result.stderr


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@on_each_family
def test_agent_pt_cannot_run_code(script):
    RUN_DIR.mkdir()
    torch.save({"agent": MkdirOnUnpickle()}, RUN_DIR / "agent.pt")
    invoke_main(script, run_dir=RUN_DIR, eval_only=True).assert_usage_error("agent.pt")
    run_smoke_training(script, "new", init_from=RUN_DIR).assert_usage_error("agent.pt")
    assert not Path("unpickled").exists()


def test_saved_run_cannot_import_a_module(vector_script):
    run_smoke_training(vector_script, RUN_DIR, stop_at=16)
    env_id = get_probe_env_id(vector_script, "RandomTransition")
    invoke_main(vector_script, run_dir=RUN_DIR).assert_usage_error(f"--env-id {env_id}")
    Path("untrusted.py").write_text("open('imported', 'w')")
    saved = load_checkpoint(RUN_DIR, "agent.pt")
    saved["args"]["env_id"] = "untrusted:Walk-v0"
    torch.save(saved, RUN_DIR / "agent.pt")
    result = invoke_main(vector_script, run_dir=RUN_DIR, eval_only=True)
    result.assert_usage_error("--env-id untrusted:Walk-v0")
    with pytest.raises(vector_script.UsageError, match="--env-id untrusted:Walk-v0"):
        vector_script.load_agent(RUN_DIR)
    assert not Path("imported").exists()


@on_one_script
@pytest.mark.parametrize("has_new_run", [False, True], ids=["path unused", "path reused"])
@pytest.mark.parametrize("stage", ["training", "evaluation"])
def test_renamed_run_continues_in_its_directory(script, stage, has_new_run):
    flags = {"eval_episodes": 1, "eval_every": 32, "capture_video": True}
    run_smoke_training(script, "expected", **flags)
    run_smoke_training(script, "new run", seed=2, stop_at=16, **flags)
    expected_files = {}

    def rename_run():
        RUN_DIR.rename("renamed")
        if has_new_run:
            Path("new run").rename(RUN_DIR)
        expected_files.update(snapshot_directory(RUN_DIR))

    with call_in_env_step(script, {"training": 48, "evaluation": 32}[stage], rename_run):
        report = run_smoke_training(script, RUN_DIR, **flags).report
    assert Path(report["run_dir"]).samefile("renamed")
    assert snapshot_directory(RUN_DIR) == expected_files
    assert RUN_DIR.exists() == has_new_run
    assert is_deep_equal(load_weights("renamed"), load_weights("expected"))
    assert read_episodes("renamed") == read_episodes("expected")
    assert read_evaluations("renamed") == read_evaluations("expected")
    assert get_steps(read_scalars("renamed")["charts/SPS"]) == [16, 32, 48, 64, 80, 96]
    assert len(list(Path("renamed/videos").iterdir())) == 3


@on_one_script
def test_run_survives_a_change_of_working_directory(script, tmp_path):
    Path("elsewhere").mkdir()
    with call_at_step(script, 48, lambda _trainer, patch: patch.chdir("elsewhere")):
        assert run_smoke_training(script, RUN_DIR).report["step"] == 96
    assert load_checkpoint(tmp_path / RUN_DIR)["step"] == 96
    assert not any((tmp_path / "elsewhere").iterdir())


@on_one_script
def test_deleted_run_does_not_write_into_its_replacement(script):
    def replace_directory(_trainer, _patch):
        shutil.rmtree(RUN_DIR)
        RUN_DIR.mkdir()

    with call_at_step(script, 48, replace_directory):
        result = run_smoke_training(script, RUN_DIR)
    assert result.exit_code == 1
    assert "was deleted" in result.stderr
    assert not any(RUN_DIR.iterdir())


@on_one_script
def test_renamed_run_keeps_its_lock(script):
    with open_run(script) as (_run, iterations):
        next(iterations)
        RUN_DIR.rename("renamed")
        run_smoke_training(script, "renamed").assert_usage_error("renamed/.lock")
        assert run_smoke_training(script, RUN_DIR, seed=2, stop_at=32).exit_code == 0
    assert (load_checkpoint("renamed")["step"], load_checkpoint(RUN_DIR)["step"]) == (16, 32)
