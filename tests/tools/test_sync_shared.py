"""tools/sync_shared.py copies shared blocks, and changes nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sync_shared
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, snapshot_directory

TEMPLATE = """\
NAME = {name!r}


# shared: first
{first}


# shared: second
{second}


# end shared


class Args:
    # shared: flags
    {flags}
    # end shared
"""
OLD_BLOCKS = {"first": "A = 1", "second": "B = 1", "flags": "seed: int = 1"}


def write_script(name, **blocks):
    path = Path(f"{name}.py")
    path.write_text(TEMPLATE.format(name=name, **OLD_BLOCKS | blocks), encoding="utf-8")
    return path


def test_blocks_end_at_the_next_marker():
    expected = OLD_BLOCKS | {"flags": "    seed: int = 1"}
    assert sync_shared.read_blocks(write_script("source")) == expected


def test_command_updates_only_the_scripts_that_differ():
    blocks = {"first": 'A = "\\1 \\g<0> π"\n\n\nC = 3', "flags": "seed: int = 2"}
    write_script("source", **blocks)
    write_script("target")
    unrelated = Path("unrelated.py")
    unrelated.write_text("# shared: other\nA = 1\n# end shared\n")
    before = snapshot_directory(".")
    output = subprocess.check_output([sys.executable, sync_shared.__file__, "source.py"], text=True)
    assert output == "updated target.py\n"
    expected = TEMPLATE.format(name="target", **OLD_BLOCKS | blocks).encode()
    assert snapshot_directory(".") == before | {Path("target.py"): expected}


@given(st.lists(st.text("ab\\1 #=", max_size=6), max_size=3))
def test_replacing_blocks_changes_only_their_text(lines):
    text = "\n".join(["x", *lines, "y"])
    source = TEMPLATE.format(name="script", **OLD_BLOCKS)
    expected = TEMPLATE.format(name="script", **OLD_BLOCKS | {"second": text})
    assert sync_shared.replace_blocks(source, {"second": text, "absent": "z"}) == expected


def test_edit_of_a_real_script_reaches_each_script_with_that_block(tmp_path):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    source = tmp_path / "ppo_atari.py"
    sync_shared.main(source)
    old, new = b"def compute_gae(", b"def compute_edited_gae("
    before = snapshot_directory(tmp_path)
    assert sum(old in text for text in before.values()) > 1
    source.write_bytes(before[source].replace(old, new))
    sync_shared.main(source)
    assert snapshot_directory(tmp_path) == {p: text.replace(old, new) for p, text in before.items()}


@pytest.mark.parametrize(
    "text",
    [None, "# shared: first\nA = 2\n", "# shared: first\nA = 2\n" * 2 + "# end shared\n"],
    ids=["missing", "no end", "repeated name"],
)
def test_invalid_source_is_refused(capsys, text):
    write_script("target")
    if text:
        Path("source.py").write_text(text)
    before = snapshot_directory(".")
    with pytest.raises(SystemExit, match="2"):
        sync_shared.main(Path("source.py"))
    assert "source.py" in capsys.readouterr().err
    assert snapshot_directory(".") == before
