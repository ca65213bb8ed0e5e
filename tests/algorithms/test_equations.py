"""Each equation against worked examples, and against a direct transcription of its paper."""

import math

import numpy as np
import pytest
import torch
from algorithm_support import compute_reference_projection
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

import a2c_lunarlander as a2c
import ppo_atari as ppo
import ppo_pendulum
import rainbow_atari as rainbow
import sac_discrete_pendulum as sac

small_floats, unit_floats = st.floats(-5, 5, width=32), st.floats(0, 1, width=32)
transitions = st.tuples(small_floats, small_floats, small_floats, st.booleans(), st.booleans())


def test_gae_matches_worked_example():
    # TD errors: 1 + 1 - 1 = 1; 2 + 0 - 2 = 0 (terminated); 0 + 4 - 3 = 1 (truncated); 2; 4.
    reward, value = tensor([1.0, 2, 0, 1, 3]), tensor([1.0, 2, 3, 0, 2])
    next_value = tensor([2.0, 9, 8, 2, 6])
    terminated, truncated = torch.arange(5) == 1, torch.arange(5) == 2
    advantage = ppo.compute_gae(
        reward, value, next_value, terminated, truncated, gamma=0.5, gae_lambda=0.5
    )
    assert advantage.tolist() == [1, 0, 1, 3, 4]


@given(st.lists(transitions, min_size=1), unit_floats, unit_floats)
def test_gae_is_discounted_sum_of_td_errors(steps, gamma, gae_lambda):
    expected = []
    for t in range(len(steps)):
        expected.append(0.0)
        for k, (reward, value, next_value, terminated, truncated) in enumerate(steps[t:]):
            td_error = reward + (0 if terminated else gamma * next_value) - value
            expected[t] += (gamma * gae_lambda) ** k * td_error
            if terminated or truncated:
                break
    columns = map(tensor, zip(*steps, strict=True))
    advantage = ppo.compute_gae(*columns, gamma=gamma, gae_lambda=gae_lambda)
    assert advantage.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0)],
)
def test_ppo_loss_clips_only_improvements(ratio, advantage, loss, gradient):
    log_prob = tensor([math.log(ratio) - 1], requires_grad=True)
    result = ppo.ppo_loss(log_prob, tensor([-1.0]), tensor([advantage]), clip_coef=0.2)
    result.backward()
    assert (result.item(), log_prob.grad.item()) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    ("value", "clip_coef", "loss"),
    [(2, None, 0.5), (2, 0.5, 1.125), (0, 0.5, 4.5), (1.5, 1, 1.125)],
)
def test_critic_loss_takes_larger_error(value, clip_coef, loss):
    value, old_value, target = tensor([[value], [1.0], [3.0]])
    assert ppo.critic_loss(value, old_value, target, clip_coef=clip_coef) == loss


def test_approx_kl_and_clipfrac_match_worked_example():
    actual = ppo.approx_kl_and_clipfrac(tensor([2, 1.1, 0.5, 1]).log(), clip_coef=0.2)
    assert actual == pytest.approx(((0.6 - math.log(1.1)) / 4, 0.5))


def test_explained_variance_matches_worked_examples():
    target = tensor([1.0, 2, 3, 6])
    values = target + 7, target / 2, target * 0, -target
    assert [ppo.explained_variance(v, target) for v in values] == pytest.approx([1, 0.75, 0, -3])
    assert ppo.explained_variance(target, torch.ones(4)).isfinite()


def test_policy_gradient_loss_matches_worked_example():
    assert a2c.policy_gradient_loss(tensor([-1.0, -2]), tensor([4.0, -1])) == 1


def test_categorical_functions_match_worked_example():
    log_probs = tensor([0.7, 0.2, 0.1]).log().expand(20_000, -1)
    assert_close(ppo.compute_entropy(log_probs[:1]), tensor([0.801819]))
    assert_close(ppo.gather_action_values(log_probs[:2], tensor([2, 0])).exp(), tensor([0.1, 0.7]))
    frequencies = ppo.sample_categorical(log_probs).bincount() / 20_000
    assert_close(frequencies, log_probs[0].exp(), atol=0.01, rtol=0)


def test_gaussian_functions_match_torch_distributions():
    action, mean, log_std = torch.randn(5, 3), torch.randn(5, 3), torch.randn(3)
    normal = torch.distributions.Normal(mean, log_std.exp())
    log_prob = ppo_pendulum.gaussian_log_prob(action, mean, log_std)
    assert_close(log_prob, normal.log_prob(action).sum(-1))
    assert_close(ppo_pendulum.gaussian_entropy(log_std), normal.entropy()[0].sum())


def test_soft_value_is_expectation_under_lower_critic():
    log_probs, q_values = tensor([[0.75, 0.25]]).log(), tensor([[[4.0, 9]], [[5.0, 8]]])
    assert_close(sac.soft_value(log_probs, q_values, alpha=2), tensor([3 + 2 + 2 * 0.562335]))


def test_policy_loss_has_gradient_when_softmax_saturates():
    logits = tensor([[0.0, 200]], requires_grad=True)
    q_values = tensor([[[2 * math.log(3), 5]], [[9.0, 0]]])  # the optimal policy is [0.75, 0.25]
    sac.policy_loss(logits.log_softmax(-1), q_values, alpha=2).backward()
    assert_close(logits.grad, tensor([[-0.075, 0.075]]))


def test_soft_q_target_does_not_bootstrap_when_terminated():
    terminated = tensor([False, True])
    target = sac.soft_q_target(tensor([1.0, 1]), tensor([4.0, 4]), terminated, gamma=0.5)
    assert target.tolist() == [3, 1]


def test_temperature_loss_lowers_alpha_while_entropy_exceeds_target():
    log_alpha = tensor(-1.0, requires_grad=True)
    sac.temperature_loss(log_alpha, tensor(2.0), target_entropy=0.5).backward()
    assert log_alpha.grad == 1.5


def test_dueling_averages_over_actions_only():
    value, advantage = tensor([[10.0], [0]]), tensor([[[1.0], [3]], [[50.0], [90]]])
    assert rainbow.dueling(value, advantage).squeeze(-1).tolist() == [[9, 11], [-20, 20]]


def test_n_step_return_stops_at_episode_end():
    reward = np.array([0, 0, 0, 0, 0, 0, 0, 1, 9, 9])  # the nines belong to the next episode
    window = np.arange(4, 8)[:, None] + np.arange(3)
    result = rainbow.n_step_return(reward[window], window == 7, window >= 0, gamma=0.5)
    assert np.array(result).tolist() == [[0, 0.25, 0.5, 1], [0.125, 0, 0, 0], [3, 3, 2, 1]]


@given(
    st.sampled_from([2, 51, 124]),
    st.sampled_from([0.0, 1.0, -10.0, 10.0, 30.0]) | small_floats,
    st.sampled_from([0.0, 1.0]) | unit_floats,
)
def test_projection_matches_reference(num_atoms, reward, discount):
    torch.manual_seed(0)
    atoms, probs = torch.linspace(-10, 10, num_atoms), torch.randn(1, num_atoms).softmax(-1)
    (result,) = rainbow.project_distribution(probs, tensor([reward]), tensor([discount]), atoms)
    expected = compute_reference_projection(probs[0].tolist(), reward, discount, atoms.tolist())
    assert result.tolist() == pytest.approx(expected, abs=2e-5)
    assert result.sum() == pytest.approx(1, abs=2e-5)
    mean = probs[0] @ (reward + discount * atoms).clamp(-10, 10)
    assert result @ atoms == pytest.approx(mean.item(), abs=2e-4)


def test_linear_interpolation_stays_at_end_value():
    values = [rainbow.interpolate_linearly(1, 0.5, progress) for progress in (0, 0.5, 1, 2)]
    assert values == [1, 0.75, 0.5, 0.5]
