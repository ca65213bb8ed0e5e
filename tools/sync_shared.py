"""Copy one script's shared blocks to the other scripts that have them.

    python tools/sync_shared.py ppo_atari.py

A block starts at a `# shared: NAME` line, and ends at the next such line or at `# end shared`.
"""

import re
import sys
from pathlib import Path

import tyro

BLOCK = re.compile(
    r"^ *# shared: (?P<name>.+)\n(?P<text>(?s:.*?))(?=\s*\n *# (?:shared: |end shared$))",
    re.MULTILINE,
)


def read_blocks(script: Path) -> dict[str, str]:
    """Return the text of each shared block by name."""
    source = script.read_text(encoding="utf-8")
    blocks = {match["name"]: match["text"] for match in BLOCK.finditer(source)}
    if len(blocks) != len(re.findall(r"^ *# shared: ", source, re.MULTILINE)):
        raise ValueError(f"{script} repeats a block's name, or its last block has no end")
    return blocks


def replace_blocks(source: str, blocks: dict[str, str]) -> str:
    def replace_block(match: re.Match[str]) -> str:
        return match[0].removesuffix(match["text"]) + blocks.get(match["name"], match["text"])

    return BLOCK.sub(replace_block, source)


def main(script: Path, /) -> None:
    """Copy the shared blocks of a script to the other scripts in its directory.

    Args:
        script: The script that you edited.
    """
    try:
        blocks = read_blocks(script)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    for path in sorted(script.parent.glob("*.py")):
        source = path.read_text(encoding="utf-8")
        if (updated_source := replace_blocks(source, blocks)) != source:
            path.write_text(updated_source, encoding="utf-8")
            print(f"updated {path}")


if __name__ == "__main__":
    tyro.cli(main)
