"""Read named columns from a CSV file, as a script wrote it or as a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from study.messages import UsageError

MAX_PREAMBLE_LINES = 50  # titles and blank rows above the header


def find_header(lines: list[str], names: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the header's line index, its delimiter and its normalized column names."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            if all(header.count(name) == 1 for name in names):
                return index, delimiter, header
    raise UsageError(
        f"{path}: expected a header with one column each named {', '.join(names)}, in a UTF-8 CSV"
    )


def check_thousands_separators(body: str, path: Path) -> None:
    """Reject a file in which every point or comma in a number could separate thousands."""
    numbers = re.findall(r"\d+[.,]\d+", body)
    if numbers and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number) for number in numbers):
        raise UsageError(
            f"{path}: {numbers[0]} is ambiguous; remove thousands separators, or append a 0 to a"
            " decimal fraction"
        )


def parse_numbers(cells: pd.Series, decimal_mark: str) -> np.ndarray:
    """Return `cells` as floats, with NaN for text and for a number with the other decimal mark."""
    if not pd.api.types.is_numeric_dtype(cells):
        other_mark = "," if decimal_mark == "." else "."
        cells = cells.astype(str).str.translate({ord(decimal_mark): ".", ord(other_mark): "?"})
    return pd.to_numeric(cells, errors="coerce").to_numpy(float)


def read_columns(path: Path, types: Mapping[str, type], *, is_log: bool = False) -> pd.DataFrame:
    """Return the columns that `types` maps to str, int or float, indexed by line number.

    If `is_log`, an incomplete last line is one that a run is still writing, and is ignored.
    """
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-")
    *lines, body = text.split("\n", MAX_PREAMBLE_LINES)
    header_index, delimiter, header = find_header([*lines, body.partition("\n")[0]], [*types], path)
    body = "\n".join([*lines, body][header_index + 1 :])
    complete_lines, _, last_line = body.rpartition("\n")
    if is_log and last_line.count(delimiter) < len(header) - 1:
        body = complete_lines
    # The scripts write seconds with three decimals, which shows a file's decimal mark.
    if delimiter != "," and "seconds" not in header:
        check_thousands_separators(body, path)
    decimal_mark = "," if delimiter != "," and re.search(r"\d,\d", body) else "."
    try:
        table = pd.read_csv(
            io.StringIO(body),
            sep=delimiter,
            decimal=decimal_mark,
            names=range(len(header) + 1),  # the extra column detects rows with too many cells
            dtype={header.index(name): str for name in types if types[name] is str},
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise UsageError(f"{path}: rows do not match the header ({str(error).strip()})") from error
    if not isinstance(table.index, pd.RangeIndex):  # pandas indexes by the first row's extra cells
        raise UsageError(f"{path}, line {header_index + 2}: more cells than the header has")
    table.index += header_index + 2
    table = table.dropna(how="all")
    if (line := table[len(header)].first_valid_index()) is not None:
        raise UsageError(f"{path}, line {line}: more cells than the header has")

    columns = {}
    for name, column_type in types.items():
        cells = table[header.index(name)]
        if column_type is str:
            values = cells.fillna("").str.strip().to_numpy()
            is_invalid = values == ""
        else:
            values = parse_numbers(cells, decimal_mark)
            is_invalid = ~np.isfinite(values) | ((column_type is int) & (values != values.round()))
        if is_invalid.any():
            line, cell = table.index[is_invalid.argmax()], cells.iloc[is_invalid.argmax()]
            expected = "a name" if column_type is str else "a number without units or separators"
            raise UsageError(
                f"{path}, line {line}: the {name} is '{'' if pd.isna(cell) else cell}';"
                f" expected {expected}"
            )
        columns[name] = values
    return pd.DataFrame(columns, index=table.index)
