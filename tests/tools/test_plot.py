"""tools/plot.py: finding and grouping runs, and the table by environment."""

from pathlib import Path

import plot
import pytest
from plot_support import make_run, run_plot_table
from study.runs import load_runs
from torch.utils.tensorboard import SummaryWriter

HASH_A, HASH_B = "a" * 64, "b" * 64


def read_labels(capsys, *argv):
    return [label for (label,) in run_plot_table(capsys, "settings", *argv)[0]]


def write_tensorboard(directory, scores, **options):
    with SummaryWriter(directory, **options) as writer:
        for step, score in scores.items():
            writer.add_scalar("eval/return", score, step)
            writer.add_scalar("eval/length", -1, step)


def test_table_has_final_score_of_each_group(capsys):
    make_run("a", [0, 1, 3])
    make_run("b", [0, 0, 0, 5, 7])
    make_run("c", [9], gamma=0.5)
    make_run("deep/d", [4], env_id="Other-v0", gamma=0.1)
    make_run("just started", [])
    columns = "environment,settings,runs,min steps,max steps,mean,95% low,95% high"
    rows, stderr = run_plot_table(capsys, columns, "study/a", "--window", "2")
    assert rows == [
        ("Other-v0", "gamma=0.1", "1", "100", "100", "4.00", "", ""),
        ("Task-v0", "gamma=0.5", "1", "100", "100", "9.00", "", ""),
        ("Task-v0", "gamma=0.9", "2", "300", "500", "4.00", "2.00", "6.00"),
    ]
    assert "just started has no training score" in stderr
    assert "pools scores from steps 300 to 500" in stderr


def test_table_has_final_evaluation_beside_training_score(capsys):
    make_run("a", [155, 155], {100: [9000], 200: [240, 246]})
    make_run("b", [105, 105], {100: [0], 200: [446]}, gamma=0.5)
    make_run("c", [105, 105], {}, gamma=0.5)
    make_run("no episode", [], {200: [7]}, gamma=0.1)
    rows, _ = run_plot_table(capsys, "runs,max steps,mean,eval runs,eval mean")
    assert rows == [
        ("1", "200", "", "1", "7.00"),
        ("2", "200", "105.00", "1", "446.00"),
        ("1", "200", "155.00", "1", "243.00"),
    ]


def test_outdated_evaluation_is_reported(capsys):
    make_run("a", [1, 2, 3], {100: [5]})
    make_run("b", [1, 2, 3], {300: [5]})
    _, stderr = run_plot_table(capsys, "runs")
    assert stderr.count("trained to step 300, but its evaluation score is from step 100") == 1


def test_format_1_evaluations_come_from_tensorboard(capsys):
    directory = make_run("a", [1, 1])
    assert run_plot_table(capsys, "eval runs,eval mean")[0] == [("0", "")]
    write_tensorboard(directory, {100: 1, 300: 99})
    write_tensorboard(directory, {200: 2.5}, purge_step=101)
    with max(directory.glob("events.*")).open("ab") as file:
        file.write(b"\x40" + bytes(20))  # a record that is still being written
    assert run_plot_table(capsys, "eval runs,eval mean")[0] == [("1", "2.50")]


def test_resumed_format_1_run_merges_evaluation_history():
    write_tensorboard(make_run("a", [1, 1, 1], {200: [4, 6]}), {100: 1, 200: 99, 300: 99})
    (run,) = load_runs([Path("study")], None, include_history=True)
    curve = run.curves["evaluation"]
    assert (curve.steps.tolist(), curve.scores.tolist()) == ([100, 200], [1, 5])


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-1000] * 90 + [-140, -132] * 5, "-136.00"),
        ([0] * 1900 + [3] * 100, "3.00"),
        ([0, 8], "8.00"),
    ],
    ids=["last tenth", "at most 100", "at least 1"],
)
def test_default_window_excludes_early_training(returns, expected, capsys):
    make_run("a", returns)
    assert run_plot_table(capsys, "mean")[0] == [(expected,)]


def test_window_averages_simultaneous_episodes():
    path = make_run("a", []) / "episodes.csv"
    path.write_text("step,seconds,return\n5,1,8\n5,1,0\n9,2,1\n9,2,1\n")
    curve = load_runs([path.parent], 3, include_history=False)[0].curves["training"]
    assert (curve.steps.tolist(), curve.scores.tolist()) == ([5, 9], [4, 2])


@pytest.mark.parametrize(
    ("score", "expected"),
    [(0.00123, "0.00123"), (-4e-7, "-4.00e-07"), (0, "0.00"), (1234, "1234.00")],
)
def test_scores_keep_significant_digits(score, expected, capsys):
    make_run("a", [score])
    assert run_plot_table(capsys, "mean")[0] == [(expected,)]


def test_repeated_seed_counts_once(capsys):
    make_run("a", [5], seed=1)
    make_run("b", [5, 2], seed=1)
    make_run("c", [5, 4], seed=2)
    rows, stderr = run_plot_table(capsys, "runs,mean")
    assert rows == [("2", "3.00")]
    assert f"{Path('study/a').resolve()} is excluded" in stderr


def test_symbolic_links_are_followed_once(capsys):
    make_run("a", [1])
    make_run("../elsewhere/b", [3])
    links = {"linked": "../elsewhere", "again": "a", "cycle": ".", "broken": "missing"}
    for name, target in links.items():
        Path("study", name).symlink_to(target)
    rows, stderr = run_plot_table(capsys, "runs,mean")
    assert rows == [("2", "2.00")]
    assert stderr == "warning: study/broken is a broken symbolic link\n"


def test_schedule_lengths_are_not_pooled(capsys):
    make_run("a", [1], total_timesteps=100)
    make_run("b", [1], total_timesteps=200)
    make_run("c", [1], config={"total_timesteps_history": [200]}, total_timesteps=200)
    make_run("d", [1], config={"total_timesteps_history": [100, 200]}, total_timesteps=200)
    assert run_plot_table(capsys, "settings,runs")[0] == [
        ("total-timesteps=100", "1"),
        ("total-timesteps=100 then 200", "1"),
        ("total-timesteps=200", "2"),
    ]


def test_scripts_and_presets_label_their_groups(capsys):
    make_run("a", [1], preset="standard")
    make_run("b", [1], preset="fast", gamma=0.5)
    make_run("c", [1], config={"script": "mine.py"}, extra=1)
    assert read_labels(capsys) == ["mine", "ppo, preset=fast", "ppo, preset=standard"]


@pytest.mark.parametrize("second_env_id", ["Task-v0", "Other-v0"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"gamma": 0.5}),
        ({"preset": "standard"}, {"preset": "fast"}),
        ({}, {"extra": None}),
        ({"extra": None}, {"extra": "None"}),
        ({}, {"extra": "unset"}),
        ({"eval_policy": "greedy"}, {"eval_policy": "sample"}),
        ({"eval_max_steps": 10}, {"eval_max_steps": 1000}),
        ({}, {"config": {"script": "ppo.txt"}}),
    ],
)
def test_different_settings_get_different_labels(first, second, second_env_id, capsys):
    make_run("a", [1], **first)
    make_run("b", [1], env_id=second_env_id, **second)
    assert len(set(read_labels(capsys))) == 2


def test_env_kwargs_are_part_of_the_environment(capsys):
    make_run("a", [1])
    make_run("b", [1], env_kwargs={"x": 1, "y": 2})
    make_run("c", [1], env_kwargs={"y": 2, "x": 1})
    rows, _ = run_plot_table(capsys, "environment,settings,runs")
    assert rows == [("Task-v0", "ppo", "1"), ('Task-v0 {"x": 1, "y": 2}', "ppo", "2")]


def test_script_hashes_are_pooled_only_on_request(capsys):
    for name, hashes in {"a": [HASH_A], "b": [HASH_B], "c": [HASH_A, HASH_B], "d": []}.items():
        make_run(name, [1], config={"script_sha256": hashes})
    suffixes = ["aaaaaaaa", "aaaaaaaa+bbbbbbbb", "bbbbbbbb", "unknown"]
    assert read_labels(capsys) == [f"script-sha256={suffix}" for suffix in suffixes]
    assert run_plot_table(capsys, "runs", "--ignore", "script-sha256") == ([("4",)], "")


def test_format_1_run_pools_with_format_2_defaults_and_warns(capsys):
    defaults = {"env_kwargs": {}, "episodic_life": True, "clip_rewards": True, "init_from": None}
    make_run("a", [1])
    make_run("b", [1], {}, {"script_sha256": [HASH_A]}, eval_policy="greedy", **defaults)
    rows, stderr = run_plot_table(capsys, "settings,runs")
    assert rows == [("ppo", "2")]
    assert "a has no script hash" in stderr


def test_user_text_is_escaped(capsys):
    make_run("a", [1], env_id="=$\\bad{$|x", config={"script": "_my_ppo.py"})
    rows, _ = run_plot_table(capsys, "environment,settings", "--out", "a.svg")
    assert rows == [("'=$\\bad{$|x", "_my_ppo")]
    assert ">=$\\bad{$|x<" in Path("a.svg").read_text()
    assert ">_my_ppo<" in Path("a.svg").read_text()
    plot.main(["study"])
    assert "| =\\$\\\\bad{\\$\\|x | \\_my_ppo | 1 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "expected_text"),
    [
        ("nowhere", "nowhere"),
        ("--out a.doc", "--out"),
        ("--profile a.doc", "--profile"),
        ("--out a.png --profile a.png", "different files"),
        ("--window 0", "--window"),
        ("--ignore gama", "gama"),
        ("--ignore seed", "identifies a run"),
        ("--out a.png --curves evaluation", "no run has any evaluation"),
        ("--profile a.png", "two or more environments"),
        ("--baseline other", "expected exactly one of\n  ppo"),
        ("--reference-scores missing.csv", "missing.csv"),
    ],
)
def test_invalid_flags_are_rejected(argv, expected_text, capsys):
    make_run("a", [1])
    assert plot.main(["study", *argv.split()]) == 2
    assert expected_text in capsys.readouterr().err
    assert not Path("a.png").exists()


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"script": "a", "format": 3, "args": {"env_id": "a"}}']
)
def test_unreadable_config_is_named(text, capsys):
    (make_run("a", [1]) / "config.json").write_text(text)
    assert plot.main(["study"]) == 2
    assert "config.json" in capsys.readouterr().err
