"""Sharded backpropagation in the Atari scripts, and every script's use of torch threads."""

import itertools
import math
import os
import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest
import torch
from algorithm_support import make_atari_batch, make_update_inputs, run_trainer
from registry import ATARI_SCRIPTS, get_record
from support import ROOT, is_deep_equal
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fake_emulator")
TIMEOUT = 60  # seconds; reached only if shards that should be concurrent are not


def make_indexed_batch(script, batch_size):
    """Return a batch whose `obs` [B, 3] is random and whose other fields are the row indices."""
    indices = [torch.arange(batch_size)] * (len(script.Batch._fields) - 1)
    return script.Batch(torch.randn(batch_size, 3), *indices)


def make_sharding_flags(script, batch_size):
    if get_record(script).algorithm == "ppo":
        return {"num_steps": batch_size // 2, "num_minibatches": 1, "update_epochs": 1}
    return {"batch_size": batch_size}


def get_gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize(("batch_size", "thread_count"), [(32, 2), (50, 3), (135, 8), (5, 4)])
def test_shards_handle_unused_and_frozen_parameters(atari_script, batch_size, thread_count):
    names = "shared", "frozen", "unused", "first_row", "last_row"
    layers = nn.ModuleDict({name: nn.Linear(3, 1) for name in names})
    layers.frozen.requires_grad_(False)
    batch = make_indexed_batch(atari_script, batch_size)

    def compute_loss(shard):
        losses = (layers.shared(shard.obs) + layers.frozen(shard.obs)).square().squeeze(-1)
        for layer, index in (layers.first_row, 0), (layers.last_row, batch_size - 1):
            if index in shard.action:
                losses = losses + layer(shard.obs).squeeze(-1) * (shard.action == index)
        return losses.mean(), {"losses": losses}

    loss, expected_outputs = compute_loss(batch)
    loss.backward()
    expected_gradients = [None if g is None else g.clone() for g in get_gradients(layers)]
    layers.unused.bias.grad = torch.ones(1)  # stale gradients must be discarded

    optimizer = torch.optim.SGD(layers.parameters())
    outputs = atari_script.backpropagate(compute_loss, batch, optimizer, thread_count)
    assert_close(get_gradients(layers), expected_gradients)
    assert_close(outputs, expected_outputs)
    assert not outputs["losses"].requires_grad


@pytest.mark.parametrize(("batch_size", "num_threads"), [(32, 2), (50, 3)])
def test_sharded_update_matches_one_shard(atari_script, make_trainer, batch_size, num_threads):
    def compute_update(thread_count):
        flags = make_sharding_flags(atari_script, batch_size) | {"precision": "float32"}
        trainer = make_trainer(atari_script, num_threads=thread_count, **flags)
        is_off_policy = get_record(atari_script).is_off_policy
        update = trainer.take_gradient_step if is_off_policy else trainer.update_agent
        outputs = update(*make_update_inputs(atari_script, batch_size))
        return get_gradients(trainer.agent), outputs

    assert_close(compute_update(num_threads), compute_update(1), atol=1e-5, rtol=1e-4)


def test_gradients_are_independent_of_completion_order(atari_script):
    layer, batch = nn.Linear(3, 100), make_indexed_batch(atari_script, 64)
    optimizer = torch.optim.SGD(layer.parameters())

    def backpropagate_in_order(order):
        events, completed = [threading.Event() for _ in range(5)], []
        events[0].set()

        def compute_loss(shard):
            shard_index = int(shard.action[0]) // 16
            rank, output = order.index(shard_index), layer(shard.obs)

            def release_next_shard(_):
                completed.append(shard_index)
                events[rank + 1].set()

            assert events[rank].wait(TIMEOUT)
            output.register_hook(release_next_shard)  # runs at the end of the backward pass
            return output.square().mean(), {"output": output[:, 0]}

        outputs = atari_script.backpropagate(compute_loss, batch, optimizer, 4)
        assert completed == list(order)
        return outputs, get_gradients(layer)

    expected, *results = map(backpropagate_in_order, itertools.permutations(range(4)))
    assert all(is_deep_equal(result, expected) for result in results)


def test_bfloat16_shards_do_not_share_cached_weights(atari_script, make_trainer):
    """One shard runs entirely while the other holds casts of the weights that have no gradient."""

    def compute_gradients(is_interleaved):
        trainer = make_trainer(atari_script, precision="bfloat16", num_threads=2)
        inputs, compute_loss = make_update_inputs(atari_script, 32), trainer.compute_loss
        barrier = threading.Barrier(2, timeout=TIMEOUT)

        def compute_interleaved_loss(*args, **options):
            if threading.current_thread() is threading.main_thread():
                with torch.no_grad(), atari_script.cache_autocast_weights():
                    trainer.agent(make_atari_batch(atari_script, 1).obs)
                    barrier.wait()
                    barrier.wait()
                return compute_loss(*args, **options)
            barrier.wait()
            result = compute_loss(*args, **options)
            barrier.wait()
            return result

        trainer.compute_loss = compute_interleaved_loss if is_interleaved else compute_loss
        trainer.take_gradient_step(*inputs)
        return get_gradients(trainer.agent)

    assert is_deep_equal(compute_gradients(True), compute_gradients(False))


@pytest.mark.parametrize(
    ("batch_size", "thread_count", "expected"),
    [(256, 64, [32] * 8), (32, 64, [16] * 2), (31, 64, [31]), (256, 1, [256])],
)
def test_shard_count_is_capped(atari_script, batch_size, thread_count, expected):
    layer, shard_sizes = nn.Linear(3, 1), []

    def compute_loss(shard):
        shard_sizes.append(len(shard.obs))
        return layer(shard.obs).mean(), {}

    batch = make_indexed_batch(atari_script, batch_size)
    atari_script.backpropagate(
        compute_loss, batch, torch.optim.SGD(layer.parameters()), thread_count
    )
    assert shard_sizes == expected


def test_acting_and_each_shard_use_one_torch_thread(atari_script, make_trainer):
    torch.set_num_threads(2)
    flags = make_sharding_flags(atari_script, 32) | {"total_timesteps": 32}
    trainer, calls = make_trainer(atari_script, num_threads="auto", **flags), set()

    def record_call(*_):
        is_main = threading.current_thread() is threading.main_thread()
        calls.add((is_main, torch.get_num_threads()))

    trainer.agent.register_forward_pre_hook(record_call)
    run_trainer(trainer)
    assert calls == {(True, 1), (False, 1)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_auto_thread_count_follows_affinity_mask():
    if len(cpus := os.sched_getaffinity(0)) < 2:
        pytest.skip("the affinity mask cannot be narrowed")
    lines = [f"import os; os.sched_setaffinity(0, [{min(cpus)}])"]
    for name in (script.__name__ for script in ATARI_SCRIPTS):
        lines.append(f"import {name}; print({name}.get_thread_count({name}.Args()))")
    env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", "\n".join(lines)]
    stdout = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert stdout.split() == ["1"] * len(ATARI_SCRIPTS)


@pytest.mark.parametrize("ending", ["completion", "break", "exception"])
def test_thread_count_of_caller_is_restored(script, make_trainer, ending):
    torch.set_num_threads(3)
    trainer, thread_counts = make_trainer(script, total_timesteps=32), set()
    assert torch.get_num_threads() == 3
    record_step = script.EpisodeStatistics.record_step

    def record_thread_count(*args):
        thread_counts.add(torch.get_num_threads())
        if ending == "exception":
            raise ConnectionAbortedError
        record_step(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.EpisodeStatistics, "record_step", record_thread_count)
        with pytest.raises(ConnectionAbortedError) if ending == "exception" else nullcontext():
            run_trainer(trainer, 1 if ending == "break" else math.inf)
    assert thread_counts == {1}
    assert torch.get_num_threads() == 3
