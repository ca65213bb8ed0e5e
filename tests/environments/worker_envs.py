"""An environment that fails on request, and records its instances in files."""

import multiprocessing
import os
import random
import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from custom_envs import ActionValidatingEnv

FAILING_STEP = 20  # of one instance: in the third rollout of a smoke run


class TwoArgumentError(Exception):
    def __init__(self, message, code):
        super().__init__(f"{message} ({code})")


def raise_error(error):
    raise error


def block_forever():
    Path("blocked").touch()
    threading.Event().wait()


def run_child_process():
    process = multiprocessing.get_context("fork").Process(target=int)
    process.start()
    process.join()


EVENTS = {
    "none": lambda: None,
    "raise": lambda: raise_error(RuntimeError("simulator failure")),
    "raise with two arguments": lambda: raise_error(TwoArgumentError("simulator failure", 7)),
    "raise unpicklable": lambda: raise_error(RuntimeError("simulator failure", threading.Lock())),
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "block": block_forever,
    "start a process": run_child_process,
}


class WorkerEnv(ActionValidatingEnv):
    """In one worker process, `event` happens in `method`. Each worker has a PID.open file."""

    def __init__(self, directory, event="none", method="step"):
        super().__init__()
        self.directory, self.total_step_count = Path(directory), 0
        self.event, self.method = event, method
        self.is_in_worker = multiprocessing.current_process().name.startswith("Worker")
        if self.is_in_worker:
            (self.directory / f"{os.getpid()}.open").touch()
        self.trigger_event("constructor")

    def trigger_event(self, method):
        if method == self.method and multiprocessing.current_process().name.endswith(">-1"):
            EVENTS[self.event]()

    def reset(self, *, seed=None, options=None):
        self.trigger_event("reset")
        return super().reset(seed=seed)

    def get_reward(self, action):
        self.total_step_count += 1
        if self.total_step_count == FAILING_STEP:
            self.trigger_event("step")
        return 1

    def close(self):
        if self.is_in_worker:
            (self.directory / f"{os.getpid()}.closed").touch()


class GlobalRandomEnv(ActionValidatingEnv):
    def get_reward(self, action):
        return np.random.random() + random.random() + torch.rand(()).item()


gym.register("Worker-v0", WorkerEnv)
gym.register("GlobalRandom-v0", GlobalRandomEnv)
