"""The replay buffers against list-based references."""

import functools
import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from algorithm_support import OFF_POLICY_SCRIPTS, round_trip_state
from hypothesis import given
from hypothesis import strategies as st
from support import get_script_name, invoke_main, is_deep_equal

import rainbow_atari as rainbow
import sac_discrete_pendulum as sac

GAMMA = 0.5


def encode_frames(stacks):
    """Convert frame ids [N, 4] to observations [N, 84, 84, 4], with each id in two pixels."""
    obs = torch.zeros(len(stacks), 84, 84, 4, dtype=torch.uint8)
    obs[:, 0, 0], obs[:, 83, 1] = torch.tensor(stacks) // 256, torch.tensor(stacks) % 256
    return obs


def decode_frames(obs):
    return (obs[:, 0, 0].long() * 256 + obs[:, 83, 1]).tolist()


class ReplayOracle:
    """Adds each step to Rainbow's buffer, and to lists that keep every episode and frame stack."""

    def __init__(self, num_envs, row_count, n_step, alpha=0.5):
        options = {"n_step": n_step, "gamma": GAMMA, "alpha": alpha}
        self.make_buffer = functools.partial(
            rainbow.PrioritizedReplayBuffer, num_envs * row_count, num_envs, **options
        )
        self.buffer, self.num_envs = self.make_buffer(), num_envs
        self.counter, self.episodes = itertools.count(1), []
        self.stacks, self.current_episodes = [None] * num_envs, [None] * num_envs
        self.frame_ids = [[] for _ in range(num_envs)]
        self.reset_envs([True] * num_envs)

    def push_frame(self, index, previous_ids):
        self.frame_ids[index].append(next(self.counter))
        self.stacks[index] = [*previous_ids, self.frame_ids[index][-1]]

    def start_episode(self, index):
        self.current_episodes[index] = []
        self.episodes.append(self.current_episodes[index])

    def reset_envs(self, is_reset):
        for index in np.flatnonzero(is_reset):
            self.push_frame(index, [0, 0, 0])
            self.start_episode(index)
        self.buffer.add_initial_frames(encode_frames(self.stacks), torch.tensor(is_reset))

    def step(self, events):
        previous_stacks = list(self.stacks)
        action = torch.tensor([stack[-1] % 7 for stack in previous_stacks])
        reward = action.float() - 3
        terminated = [event in ("life_lost", "game_over") for event in events]
        for i, stack in enumerate(previous_stacks):
            self.push_frame(i, stack[1:])
            transition = stack, action[i], reward[i], terminated[i], self.stacks[i]
            self.current_episodes[i].append(transition)
            if terminated[i]:
                self.start_episode(i)
        self.buffer.add(action, encode_frames(self.stacks), reward, torch.tensor(terminated))
        self.reset_envs([event in ("game_over", "timed_out") for event in events])

    def save_and_resume(self):
        saved, _ = round_trip_state(self.buffer.state_dict())
        self.buffer = self.make_buffer()
        self.buffer.load_state_dict(saved)
        assert not saved  # each chunk was released
        self.reset_envs([True] * self.num_envs)

    def iter_expected_transitions(self):
        row_count = self.buffer.size // self.num_envs
        retained_ids = {frame_id for ids in self.frame_ids for frame_id in ids[3 - row_count :]}
        for episode in self.episodes:
            for t, (stack, action, *_) in enumerate(episode):
                window = episode[t : t + self.buffer.n_step]
                reward = sum(GAMMA**k * float(step[2]) for k, step in enumerate(window))
                *_, terminated, next_stack = window[-1]
                discount = 0 if terminated else GAMMA ** len(window)
                if stack[-1] in retained_ids:
                    yield stack, int(action), reward, discount, next_stack

    def iter_stored_transitions(self):
        indices = np.flatnonzero(self.buffer.priorities[np.arange(self.buffer.size)])
        obs, *tensors, next_obs, _ = self.buffer.get_batch(indices, indices)
        columns = decode_frames(obs), *(t.tolist() for t in tensors), decode_frames(next_obs)
        return zip(*columns, strict=True)


event = st.sampled_from([None] * 4 + ["life_lost", "game_over", "timed_out"])
iteration = st.tuples(st.tuples(event, event, event), st.sampled_from([False] * 9 + [True]))


@given(st.integers(1, 3), st.integers(8, 30), st.integers(1, 6), st.data())
def test_rainbow_buffer_matches_oracle(num_envs, row_count, n_step, data):
    oracle, length = ReplayOracle(num_envs, row_count, n_step), data.draw(st.integers(1, 50))
    for events, is_resumed in data.draw(st.lists(iteration, min_size=length, max_size=length)):
        oracle.step(events[:num_envs])
        if is_resumed:
            oracle.save_and_resume()
        expected = sorted(oracle.iter_expected_transitions())
        assert sorted(oracle.iter_stored_transitions()) == expected


priorities = st.lists(st.sampled_from([0, 0, 1e-9, 0.1, 1, 3, 1e6]), min_size=1).filter(any)


@given(priorities, st.integers(1, 400))
def test_sum_tree_matches_cumulative_sum(values, stride):
    indices, values = np.arange(len(values)) * stride, np.array(values, float)
    tree = rainbow.SumTree(indices[-1] + 1)
    tree[indices] = 5.0
    tree[indices] = values
    assert tree.get_total() == pytest.approx(values.sum())
    midpoints, is_large = values.cumsum() - values / 2, values >= 0.1
    assert (tree.find_prefix_sum_index(midpoints[is_large]) == indices[is_large]).all()
    boundaries = np.array([0, *values.cumsum(), tree.get_total(), tree.get_total() * 1.001])
    assert np.isin(tree.find_prefix_sum_index(boundaries), indices[values > 0]).all()


@pytest.mark.parametrize("alpha", [0, 0.5])
@pytest.mark.parametrize("row_count", [16, 33, 1025])
def test_frequencies_and_weights_follow_priorities(row_count, alpha):
    oracle = ReplayOracle(1, row_count, 1, alpha)
    for _ in range(3):
        oracle.step([None])
    oracle.buffer.update_priorities(np.arange(3), torch.tensor([4.0, 16, 36]))
    oracle.save_and_resume()
    oracle.step([None])  # gets the maximum priority, at index 4: index 3 is a game's last frame
    priority = np.array([1, 4, 9, 0, 9.0]) ** alpha * [1, 1, 1, 0, 1]  # relative to the lowest
    indices, batch = oracle.buffer.sample(360, beta=0.4)
    assert np.bincount(indices) == pytest.approx(360 * priority / priority.sum(), abs=1)
    assert batch.weight.numpy() == pytest.approx(priority[indices] ** -0.4)
    assert len({oracle.buffer.sample(1, beta=1)[0].item() for _ in range(100)}) == 4


def test_transition_with_zero_error_can_be_sampled():
    oracle = ReplayOracle(1, 16, 1)
    oracle.step([None])
    oracle.buffer.update_priorities(np.array([0]), torch.zeros(1))
    indices, batch = oracle.buffer.sample(2, beta=1)
    assert (indices.tolist(), batch.weight.tolist()) == ([0, 0], [1, 1])


def test_rainbow_buffer_stores_frames_once_and_saves_filled_chunks():
    oracle = ReplayOracle(2, 10_000, 3)
    oracle.step([None, None])
    assert round_trip_state(oracle.buffer.state_dict())[1] < 7500 * 8192 * 1.01
    oracle.buffer.write_indices += 8192
    oracle.buffer.frames[8195] = 7
    oracle.save_and_resume()
    assert (oracle.buffer.frames[8195] == 7).all()
    oracle.buffer.write_indices += 10**6
    byte_count = sum(array.nbytes for array in oracle.buffer.get_state_arrays().values())
    assert byte_count / 20_000 == pytest.approx(7082, 0.001)


@pytest.mark.parametrize("channel", [0, 1, 2])
def test_rainbow_buffer_rejects_nonzero_padding(channel):
    buffer, obs = ReplayOracle(2, 16, 1).buffer, encode_frames([[0, 0, 0, 5]] * 2)
    obs[1, 40, 40, channel] = 1
    buffer.add_initial_frames(obs, torch.tensor([True, False]))  # row 1 is in mid-game
    with pytest.raises(ValueError, match="zero-padded"):
        buffer.add_initial_frames(obs, torch.tensor([False, True]))


@pytest.mark.parametrize("shape", [(), (32,), (32, 3)])
def test_rainbow_buffer_saves_added_array_attribute(shape):
    source, destination = (ReplayOracle(2, 16, 1).buffer for _ in range(2))
    source.bonus, destination.bonus = torch.rand(shape).numpy(), np.zeros(shape, np.float32)
    destination.load_state_dict(round_trip_state(source.state_dict())[0])
    assert np.array_equal(destination.bonus, source.bonus)


@pytest.mark.parametrize("script", OFF_POLICY_SCRIPTS, ids=get_script_name)
def test_buffer_larger_than_memory_is_rejected(script, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5e6))
    result = invoke_main(script)
    result.assert_usage_error("--buffer-size", "GB")
    if script is rainbow:  # a million steps of 7.1 kB
        assert re.search(r"needs 7\.1\d* GB", result.stderr)


@given(st.integers(3, 12), st.lists(st.integers(1, 3), min_size=1, max_size=12))
def test_sac_buffer_holds_latest_transitions(size, batch_sizes):
    torch.manual_seed(0)
    buffer, added_count = sac.ReplayBuffer(size, 1), 0

    def make_batch(ids):
        obs = ids[:, None].double() + 1.7e9  # not representable in float32
        return sac.Batch(obs, ids, obs + 0.5, -1.0 * ids, ids % 2 == 0)

    for batch_size in batch_sizes:
        buffer.add(make_batch(torch.arange(added_count, added_count + batch_size)))
        added_count += batch_size
        saved, _ = round_trip_state(buffer.state_dict())
        buffer = sac.ReplayBuffer(size, 1)
        buffer.load_state_dict(saved)
    batch = buffer.sample(500)
    assert set(batch.action.tolist()) == set(range(added_count)[-size:])
    assert is_deep_equal(batch, make_batch(batch.action))


def test_sac_buffer_saves_only_filled_rows():
    assert round_trip_state(sac.ReplayBuffer(10**6, 3).state_dict())[1] < 10_000
