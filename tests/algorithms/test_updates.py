"""What the training loops have in common: gradients, schedules and parameter groups."""

import pytest
import torch
from algorithm_support import OFF_POLICY_SCRIPTS, ON_POLICY_SCRIPTS, run_trainer
from registry import get_record, select_scripts
from support import get_script_name
from torch.nn.utils import get_total_norm
from torch.testing import assert_close

import ppo_atari
import rainbow_atari

CLIPPING_SCRIPTS = select_scripts(lambda record: not record.is_sac)
pytestmark = pytest.mark.usefixtures("fake_emulator")


def get_progress(script):
    """Return the fraction of a smoke run that precedes the iteration that ends at step 80."""
    return (78 if get_record(script).is_off_policy else 64) / 96


def split_parameter_group(trainer, learning_rate):
    """Move the first parameter to a new group, as if it belonged to a module beside the agent."""
    parameter = trainer.optimizer.param_groups[0]["params"].pop(0)
    trainer.optimizer.add_param_group({"params": [parameter], "lr": learning_rate})
    other_parameters = [each for each in trainer.agent.parameters() if each is not parameter]
    trainer.agent.parameters = lambda: iter(other_parameters)
    return parameter


def test_every_parameter_is_trained(script, make_trainer):
    trainer = make_trainer(script, **{"shared_trunk": False} if script is ppo_atari else {})
    initial_values = [parameter.detach().clone() for parameter in trainer.agent.parameters()]
    run_trainer(trainer)
    for parameter, initial in zip(trainer.agent.parameters(), initial_values, strict=True):
        assert parameter.grad.any()
        assert not torch.equal(parameter, initial)


@pytest.mark.parametrize("script", OFF_POLICY_SCRIPTS, ids=get_script_name)
@pytest.mark.parametrize("num_envs", [1, 3, 12])
def test_replay_ratio_is_independent_of_num_envs(script, make_trainer, num_envs):
    run_trainer(trainer := make_trainer(script, num_envs=num_envs, train_frequency=5))
    assert trainer.optimizer.state_dict()["state"][0]["step"] == len(range(20, 97, 5))


def test_schedules_are_logged_and_applied(script, make_trainer):
    algorithm, progress = get_record(script).algorithm, get_progress(script)
    flags = {"policy_lr": 0.04, "q_lr": 0.05} if "sac" in algorithm else {"learning_rate": 0.02}
    flags |= {"ent_coef": 0.03} if algorithm in ("a2c", "ppo", "ppo-lstm") else {}
    flags |= {"clip_coef": 0.06} if algorithm.startswith("ppo") else {}
    expected = {name: initial * (1 - progress) for name, initial in flags.items()}
    learning_rates = [value for name, value in expected.items() if not name.endswith("_coef")]
    if algorithm.startswith("ppo"):
        flags |= {"anneal_clip": True, "anneal_ent": True}
    if algorithm == "rainbow":
        flags |= {"noisy": False, "end_e": 0.5, "exploration_steps": 96, "anneal_lr": True}
        expected |= {"epsilon": 1 - 0.5 * progress, "beta": 0.4 + 0.6 * progress}

    metrics = run_trainer(trainer := make_trainer(script, **flags), 80)[-1]
    assert {name: metrics[f"charts/{name}"] for name in expected} == pytest.approx(expected)
    groups = trainer.optimizer.param_groups
    assert [float(group["lr"]) for group in groups] == pytest.approx(learning_rates)
    assert groups[0]["params"][0] is next(trainer.agent.parameters())


@pytest.mark.parametrize("script", ON_POLICY_SCRIPTS, ids=get_script_name)
def test_annealed_update_matches_update_with_halved_constants(script, make_trainer):
    def train_from_midpoint(is_annealed):
        factor = 1 if is_annealed else 0.5
        flags = {"learning_rate": 2**-8 * factor, "ent_coef": 0.5 * factor}
        flags |= {"anneal_lr": is_annealed, "anneal_ent": is_annealed}
        if get_record(script).algorithm.startswith("ppo"):
            flags |= {"clip_coef": 2**-8 * factor, "anneal_clip": is_annealed}
        trainer = make_trainer(script, **flags)
        next(trainer.run_iterations(48))
        return [(parameter, parameter.grad) for parameter in trainer.agent.parameters()]

    assert_close(train_from_midpoint(True), train_from_midpoint(False))


def test_rainbow_learning_rate_is_constant_by_default(make_trainer):
    run_trainer(trainer := make_trainer(rainbow_atari, learning_rate=0.02), 80)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.02


@pytest.mark.parametrize("anneal_lr", [False, True])
def test_added_parameter_group_is_annealed_from_own_rate(script, make_trainer, anneal_lr):
    trainer = make_trainer(script, anneal_lr=anneal_lr)
    split_parameter_group(trainer, 0.007)
    run_trainer(trainer, 80)
    expected = 0.007 * (1 - get_progress(script) * anneal_lr)
    assert float(trainer.optimizer.param_groups[-1]["lr"]) == pytest.approx(expected)


@pytest.mark.parametrize("script", CLIPPING_SCRIPTS, ids=get_script_name)
def test_added_parameter_group_is_clipped(script, make_trainer):
    trainer = make_trainer(script, max_grad_norm=1e-3)
    parameter = split_parameter_group(trainer, 1e-4)
    parameter.register_hook(lambda gradient: 1e4 * gradient)  # dominates the norm
    metrics = run_trainer(trainer)[-1]
    assert metrics["losses/grad_norm"] > 0.1
    gradients = [each.grad for each in (parameter, *trainer.agent.parameters())]
    assert get_total_norm(gradients) == pytest.approx(1e-3, rel=1e-2)
    assert parameter.grad.norm() > 5e-4
