import functools

import pytest
import torch
from hypothesis import settings
from registry import ATARI_SCRIPTS, SCRIPTS, VECTOR_SCRIPTS
from support import get_script_name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=SCRIPTS, ids=get_script_name)
def script(request):
    return request.param


@pytest.fixture(params=ATARI_SCRIPTS, ids=get_script_name)
def atari_script(request):
    return request.param


@pytest.fixture(params=VECTOR_SCRIPTS, ids=get_script_name)
def vector_script(request):
    return request.param


@pytest.fixture(params=[s for s in SCRIPTS if hasattr(s, "PRESETS")], ids=get_script_name)
def preset_script(request):
    return request.param


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def short_time_limit(monkeypatch):
    """The real emulator, with a time limit of 20 steps."""
    for script in ATARI_SCRIPTS:
        limited = functools.partial(script.make_emulator, max_num_frames_per_episode=80)
        monkeypatch.setattr(script, "make_emulator", limited)


@pytest.fixture
def run_components(script, monkeypatch):
    """A dict that receives the components that the script passes to Run."""
    recorded, initialize = {}, script.Run.__init__

    def record_components(self, args, **components):
        recorded.update(components)
        initialize(self, args, **components)

    monkeypatch.setattr(script.Run, "__init__", record_components)
    return recorded
