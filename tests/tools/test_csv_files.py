"""CSV files that a spreadsheet saved give the same values, or an error that names the cause."""

from pathlib import Path

import pytest
from study.csv_files import read_columns
from study.messages import UsageError

CLEAN = "step,seconds,return,length\n1000,0.500,1.5,10\n2000,1.250,-1234.5,20\n3000,2.000,6,30\n"
EQUIVALENT_FILES = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").strip(),
    "european": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "padded": "Return by step,,,\n\n" + CLEAN.title().replace("\n", "\n,,,\n").replace(",1", ", 1"),
    "reordered": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split()),
    "three columns": "\n".join(line.rpartition(",")[0] for line in CLEAN.split()),
    "trailing delimiters": CLEAN.replace("0\n", "0,\n"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "being written": CLEAN + "4000,2.5,1",
}


def parse_episodes(text, encoding="utf-8"):
    Path("episodes.csv").write_bytes(text.encode(encoding))
    types = {"step": int, "seconds": float, "return": float}
    return read_columns(Path("episodes.csv"), types, is_log=True).to_numpy().T.tolist()


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_resaved_file_has_same_values(variant):
    expected = [[1000, 2000, 3000], [0.5, 1.25, 2], [1.5, -1234.5, 6]]
    assert parse_episodes(EQUIVALENT_FILES[variant]) == expected


@pytest.mark.parametrize(
    ("text", "encoding", "expected_text"),
    [
        (CLEAN, "utf-16", "UTF-8"),
        (CLEAN.replace("return", "score"), "utf-8", "named step, seconds, return"),
        (CLEAN.replace("length", "return"), "utf-8", "one column each"),
        (CLEAN.replace("2000", '"2,000"'), "utf-8", "line 3: the step is '2,000'"),
        (CLEAN.replace("2000", "2,000"), "utf-8", "line 3: more cells"),
        (CLEAN.replace("1000", "1,000,000"), "utf-8", "line 2: more cells"),
        (EQUIVALENT_FILES["european"].replace("2000", "2.000"), "utf-8", "line 3: the step"),
        (CLEAN + "Total,,5,\n", "utf-8", "line 5: the step is 'Total'"),
    ],
)
def test_ambiguous_file_is_rejected(text, encoding, expected_text):
    with pytest.raises(UsageError, match=expected_text):
        parse_episodes(text, encoding)
