"""A resumed run continues from its checkpoint, with its saved flags."""

import json
import shutil

import pytest
import torch
from contract_support import (
    RUN_DIR,
    get_steps,
    make_raiser,
    on_each_family,
    on_one_script,
    read_config,
    read_evaluations,
    resume_run,
)
from registry import get_record
from support import (
    is_deep_equal,
    load_checkpoint,
    load_weights,
    read_episodes,
    read_scalars,
    run_smoke_training,
    snapshot_directory,
)

pytestmark = pytest.mark.usefixtures("fake_emulator")


def fail_in_first_iteration(script):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Envs, "reset", make_raiser(RuntimeError()))
        assert run_smoke_training(script, RUN_DIR).exit_code == 1
    assert load_checkpoint(RUN_DIR)["step"] == 0


def test_moved_run_resumes_its_logs_and_schedules(script):
    assert run_smoke_training(script, "original", stop_at=48, anneal_lr=True).report["step"] == 48
    early_episodes = read_episodes("original")
    shutil.move("original", RUN_DIR)
    assert resume_run(script).report["step"] == 96
    episodes = read_episodes(RUN_DIR)
    assert episodes[: len(early_episodes)] == early_episodes != []
    assert min(get_steps(episodes[len(early_episodes) :])) > 48

    run_smoke_training(script, "uninterrupted", anneal_lr=True)
    actual, expected = read_scalars(RUN_DIR), read_scalars("uninterrupted")
    schedule_tags = {"charts/learning_rate", "charts/q_lr", "charts/beta"} & actual.keys()
    assert schedule_tags
    for tag in schedule_tags:
        assert actual[tag] == expected[tag]
        assert actual[tag][0][1] != actual[tag][-1][1]
    actual, expected = (
        load_checkpoint(d)["state"]["optimizer"] for d in (RUN_DIR, "uninterrupted")
    )
    assert actual["state"][0]["step"] == expected["state"][0]["step"]
    assert actual["param_groups"] == expected["param_groups"]


def test_resuming_equals_resetting_only_the_environments(script, monkeypatch, run_components):
    """The weights would differ if the checkpoint omitted any state that learning uses."""
    run_smoke_training(script, "resumed", stop_at=48)
    state = {name: component.state_dict() for name, component in run_components.items()}
    assert is_deep_equal(load_checkpoint("resumed")["state"], state)
    assert run_smoke_training(script, "resumed").report["step"] == 96
    run_iterations = script.Trainer.run_iterations

    def reset_envs_at_step_48(trainer, start_step):
        for result in run_iterations(trainer, start_step):
            yield result
            if result.step == 48:
                break
        yield from run_iterations(trainer, 48)

    monkeypatch.setattr(script.Trainer, "run_iterations", reset_envs_at_step_48)
    assert run_smoke_training(script, "uninterrupted").report["step"] == 96
    assert is_deep_equal(load_weights("resumed"), load_weights("uninterrupted"))


@on_each_family
def test_log_entries_after_the_checkpoint_are_dropped(script):
    run_smoke_training(script, RUN_DIR, stop_at=32, eval_episodes=1, eval_every=48)
    checkpoints = {path: path.read_bytes() for path in RUN_DIR.glob("*.pt")}
    resume_run(script)
    episodes, evaluations = read_episodes(RUN_DIR), read_evaluations()
    assert get_steps(evaluations) == [32, 48, 96]
    for path, data in checkpoints.items():
        path.write_bytes(data)
    (RUN_DIR / "episodes.csv").write_text("step;seconds\r\nsaved by a spreadsheet")
    assert resume_run(script, stop_at=48, eval_episodes=0).exit_code == 0
    assert read_evaluations() == evaluations[:1]

    for path, data in checkpoints.items():
        path.write_bytes(data)
    assert resume_run(script, eval_episodes=1).exit_code == 0
    assert (read_episodes(RUN_DIR), read_evaluations()) == (episodes, evaluations)
    assert get_steps(read_scalars(RUN_DIR)["charts/SPS"]) == [16, 32, 48, 64, 80, 96]


@on_each_family
def test_finished_run_is_unchanged_unless_extended(script):
    report = run_smoke_training(script, RUN_DIR, eval_episodes=2).report
    checkpoint = load_checkpoint(RUN_DIR)
    assert resume_run(script).report == report
    assert is_deep_equal(load_checkpoint(RUN_DIR), checkpoint)
    snapshot = snapshot_directory(RUN_DIR)
    resume_run(script, total_timesteps=48).assert_usage_error("--total-timesteps", 96)
    resume_run(script, gamma=0.5).assert_usage_error("--gamma")
    resume_run(script, seed=5).assert_usage_error("--seed")
    assert snapshot_directory(RUN_DIR) == snapshot

    result = resume_run(script, total_timesteps=128, eval_episodes=0, log_every=32)
    assert (result.report["step"], result.report["eval_return"]) == (128, None)


@on_one_script
def test_total_timesteps_history_lists_each_schedule_length_once(script):
    run_smoke_training(script, RUN_DIR, stop_at=32)
    resume_run(script)
    assert read_config()["total_timesteps_history"] == [96]
    resume_run(script, total_timesteps=160, stop_at=112)
    resume_run(script, stop_at=128)
    resume_run(script, total_timesteps=192)
    assert read_config()["total_timesteps_history"] == [96, 160, 192]


@on_each_family
def test_run_from_a_gpu_resumes_on_a_cpu(script, monkeypatch):
    """Simulates the GPU run: --device cuda, with every saved tensor tagged as on cuda:0."""
    is_atari = get_record(script).is_atari
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(script, "select_device", lambda _: torch.device("cpu"))
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        flags = {"stop_at": 32, "device": "cuda", "precision": "bfloat16" if is_atari else None}
        assert run_smoke_training(script, RUN_DIR, **flags).exit_code == 0
    assert b"cuda:0" in (RUN_DIR / "checkpoint.pt").read_bytes()
    flags = {"precision": "float32"} if is_atari else {}
    assert resume_run(script, device="auto", stop_at=48, **flags).report["step"] == 48


@on_each_family
def test_flags_may_change_before_the_first_iteration(script):
    fail_in_first_iteration(script)
    assert resume_run(script, gamma=0.5, stop_at=16).report["step"] == 16
    assert read_config()["args"]["gamma"] == 0.5


@on_one_script
@pytest.mark.parametrize("file_name", ["config.json", "checkpoint.pt"])
def test_run_that_was_killed_with_only_one_file_starts_again(script, file_name):
    fail_in_first_iteration(script)
    for path in RUN_DIR.iterdir():
        if path.name != file_name:
            path.unlink()
    assert run_smoke_training(script, RUN_DIR).report["step"] == 96


def test_saved_run_does_not_take_a_flag_that_its_preset_gained(preset_script):
    name, flags = list(preset_script.PRESETS.items())[-1]
    run_smoke_training(preset_script, RUN_DIR, preset=name, stop_at=32)
    config = json.loads((RUN_DIR / "config.json").read_text())
    del config["args"]["total_timesteps"]
    (RUN_DIR / "config.json").write_text(json.dumps(config))
    args = preset_script.parse_args(
        [f"--run-dir={RUN_DIR}", f"--env-id={config['args']['env_id']}"]
    )
    assert args.total_timesteps == preset_script.Args().total_timesteps != flags["total_timesteps"]


def test_new_preset_is_refused_before_the_first_iteration(preset_script):
    fail_in_first_iteration(preset_script)
    result = resume_run(preset_script, preset=list(preset_script.PRESETS)[-1])
    result.assert_usage_error("--preset")


@on_one_script
@pytest.mark.parametrize("is_stale", [True, False], ids=["stale", "missing"])
def test_agent_pt_is_restored_from_the_final_checkpoint(script, is_stale):
    """A kill between the two files of a save leaves either state."""
    run_smoke_training(script, RUN_DIR, stop_at=32)
    stale_data = (RUN_DIR / "agent.pt").read_bytes()
    resume_run(script)
    weights = load_weights(RUN_DIR)
    (RUN_DIR / "agent.pt").unlink()
    if is_stale:
        (RUN_DIR / "agent.pt").write_bytes(stale_data)
    assert resume_run(script).report["step"] == 96
    assert is_deep_equal(load_weights(RUN_DIR), weights)
