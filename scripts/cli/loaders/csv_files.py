"""Tables of numbers, as people and spreadsheets save them. What is ambiguous is an error."""

from __future__ import annotations

import csv
import re
import unicodedata
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_Row = tuple[int, list[str]]  # its line number, and its cells
_SEPARATORS = ("\t", ";", "|", ",", " ")
_ROWS_TO_JUDGE = 200
_LIKE_A_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,' ]*(e[-+]?\d+)?", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
#: An empty line or a comment, but not a spreadsheet's "#N/A".
_NO_DATA = re.compile(r"\s*($|#+(\s|$))")
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|null|none|#.*", re.IGNORECASE)
_SUMMARY = re.compile(r"((grand|sub) ?)?totals?:?|(sum|mean|average):?", re.IGNORECASE)
_MARKS = {"point": ".", "comma": ","}
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


@dataclass(frozen=True)
class Table:
    #: In lower case; empty for a column that has none.
    names: list[str]
    values: np.ndarray


def _decode(data: bytes) -> str:
    if data[:2] == b"PK" or data[:4] == b"\xd0\xcf\x11\xe0":
        raise ValueError("it is a workbook or an archive, not text: save the sheet as CSV")
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _split(lines: list[tuple[int, str]], separator: str) -> list[_Row]:
    rows = []
    for number, line in lines:
        if separator == " ":
            cells = line.split()
        elif '"' in line:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        else:
            cells = line.split(separator)
        if any(cells := [cell.strip() for cell in cells]):
            rows.append((number, cells))
    return rows


def _numbers_in(cells: list[str]) -> int:
    return sum(bool(_LIKE_A_NUMBER.fullmatch(cell)) for cell in cells)


def _separator(lines: list[tuple[int, str]], decimal: str | None) -> str:
    """Returns the first separator that splits most rows into numbers.

    A comma is tried late, as it may be the decimal mark.
    """
    some = lines[:_ROWS_TO_JUDGE]
    numeric = [line for line in some if re.match(r"""[\s"',;|]*[-+.]?\d""", line[1])] or some
    for separator in _SEPARATORS:
        rows = [cells for _, cells in _split(numeric, separator)]
        cut = sum(len(cells) > 1 and _numbers_in(cells) > 0 for cells in rows)
        if 2 * cut > len(rows) and (separator, decimal) != (",", "comma"):
            return separator
    return ";"  # a single column


def _grouped(mark: str) -> re.Pattern[str]:
    """Returns the pattern of a number with this decimal mark and optional thousands marks."""
    others = {".": ",' ", ",": ".' "}[mark]
    whole = rf"(\d*|[1-9]\d{{0,2}}([{others}]\d{{3}})+)"
    return re.compile(rf"[-+]?{whole}([{mark}]\d*)?(e[-+]?\d+)?", re.IGNORECASE)


def _decimal_mark(rows: list[_Row], separator: str) -> str:
    """Returns the decimal mark that the numbers show, and raises if it is ambiguous."""
    patterns, unclear = {mark: _grouped(mark) for mark in ".,"}, None
    for number, cells in rows:
        for cell in (cell for cell in cells if "." in cell or "," in cell):
            fits = [mark for mark, pattern in patterns.items() if pattern.fullmatch(cell)]
            if len(fits) == 1:
                return fits[0]
            if fits and ("," in cell or separator == ";"):
                unclear = unclear or (number, cell)
    if unclear:
        raise ValueError(
            f"on line {unclear[0]}, {unclear[1]!r} could have decimals or thousands: say which "
            "mark is the decimal one, with --decimal point or --decimal comma"
        )
    return "."


def _parse(row: _Row, columns: list[int], mark: str, pattern: re.Pattern[str]) -> list[float]:
    """Returns a row's numbers. ``columns`` has the place of each cell in the file, from 0."""
    number, cells = row
    values = []
    for column, cell in zip(columns, cells, strict=True):
        text = cell
        if mark != "." or not _PLAIN.fullmatch(cell):
            text = re.sub(r"[,' ]" if mark == "." else r"[.' ]", "", cell).replace(",", ".")
            if not (pattern.fullmatch(cell) and _PLAIN.fullmatch(text)):
                what = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
                raise ValueError(f"on line {number}, in column {column + 1}, {what}")
        values.append(float(text))
    return values


def _is_value(cell: str) -> bool:
    return bool(_LIKE_A_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell))


def _is_heading(cells: list[str], width: int) -> bool:
    return 2 * sum(map(_is_value, cells)) < width or (width > 1 and sum(map(bool, cells)) == 1)


def _numbers_columns(cells: list[str]) -> bool:
    """Returns whether a row is 0, 1, 2 and so on, as the header that pandas writes by default."""
    numbers = [cell for cell in cells if _is_value(cell)]
    return bool(numbers) and numbers == list(map(str, range(len(numbers))))


def _first_sample(path: Path, rows: list[_Row], width: int, header: str | None) -> int:
    """Returns the index of the first row of data, and warns where that is open to doubt."""
    start = next((i for i, row in enumerate(rows) if not _is_heading(row[1], width)), 0)
    if with_values := [number for number, cells in rows[:start] if _numbers_in(cells)]:
        warnings.warn(
            f"{path}: line {with_values[0]} holds a number, but is left out as a title",
            stacklevel=1,
        )
    number, cells = rows[start]
    if header is not None or len(rows) == start + 1 or not _numbers_columns(cells):
        return start + (header == "numbers")
    later = (cell for _, row in rows[start + 1 :] for cell in row if _is_value(cell))
    if _numbers_in(cells) > 2 and not all(cell.lstrip("-").isdigit() for cell in later):
        return start + 1
    warnings.warn(
        f"{path}: line {number} is read as a sample, but could be a header that numbers the "
        "columns. Say which, with --csv-header numbers or --csv-header names",
        stacklevel=1,
    )
    return start


def _warn_of_text(path: Path, body: list[_Row], used: list[int]) -> None:
    kept = set(used)
    for number, cells in body:
        for column, cell in enumerate(cells):
            if cell and column not in kept:
                warnings.warn(
                    f"{path}: column {column + 1} is left out, as it holds text such as "
                    f"{cell[:40]!r} on line {number}",
                    stacklevel=1,
                )
                kept.add(column)


def _without_summaries(path: Path, body: list[_Row]) -> list[_Row]:
    """Returns the rows without those at the end that a cell such as "Total" marks, and warns."""
    numeric = {i for _, cells in body[:1] for i, cell in enumerate(cells) if _is_value(cell)}
    texts = ((cell for i, cell in enumerate(cells) if i not in numeric) for _, cells in body)
    titles = [next(filter(_SUMMARY.fullmatch, cells), None) for cells in texts]
    end = len(body)
    while end and titles[end - 1]:
        end -= 1
    if not end or any(titles[:end]):  # such words are then the values of a column
        return body
    for (number, _), title in zip(body[end:], titles[end:], strict=True):
        warnings.warn(f"{path}: line {number} is left out, as it says {title!r}", stacklevel=1)
    return body[:end]


def _warn_of_empty(path: Path, header: list[str], body: list[_Row]) -> None:
    for column, name in enumerate(header):
        if name and not any(any(cells[column : column + 1]) for _, cells in body):
            text = f"{path}: column {column + 1} ({name!r}) is left out, as it is empty"
            warnings.warn(text, stacklevel=1)


def _warn_of_comments(path: Path, text: str, separator: str, width: int) -> None:
    """Warns of the first comment that holds a whole row of numbers."""
    for number, line in enumerate(text.splitlines(), 1):
        rows = _split([(number, line.lstrip(" \t#"))], separator) if _NO_DATA.match(line) else []
        if any(_numbers_in(cells) == width > len(cells) / 2 for _, cells in rows):
            warnings.warn(f"{path}: line {number} is left out, as it is a comment", stacklevel=1)
            return


def read(path: Path, decimal: str | None = None, header: str | None = None) -> Table:
    """Reads a table of numbers.

    Titles and a header may come first. Comments, empty rows, totals and text columns are skipped.
    ``header`` is ``numbers`` if the first row of numbers is a header too, or ``names`` if not.
    """
    text = unicodedata.normalize("NFKC", _decode(path.read_bytes())).translate(_SIGNS)
    numbered = enumerate(text.rstrip("\x1a").splitlines(), 1)
    lines = [(n, line) for n, line in numbered if not _NO_DATA.match(line)]
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?', lines[0][1], re.IGNORECASE)):
        separator, lines = hint[1], lines[1:]
    else:
        separator = _separator(lines, decimal)
    rows = _split(lines, separator)
    widths = Counter(_numbers_in(cells) for _, cells in rows if _numbers_in(cells))
    if not widths:
        raise ValueError("it holds no numbers")
    width = max(widths, key=lambda each: (widths[each], each))
    start = _first_sample(path, rows, width, header)
    _warn_of_comments(path, text, separator, width)
    if not (body := _without_summaries(path, rows[start:])):
        raise ValueError("it holds only a header")
    used = sorted({i for _, cells in body for i, cell in enumerate(cells) if _is_value(cell)})
    length = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    for number, cells in body:
        if len(cells) != length and _numbers_in(cells) != width:
            raise ValueError(
                f"line {number} has {len(cells)} cells, and the other rows have {length}"
            )
    _warn_of_text(path, body, used)
    _warn_of_empty(path, next((c for _, c in rows[:start] if len(c) == length), []), body)
    body = [(n, [cells[i] if i < len(cells) else "" for i in used]) for n, cells in body]
    mark = _MARKS[decimal] if decimal else _decimal_mark(body, separator)
    pattern = _grouped(mark)
    # The first row that names nearly every column: titles come before it, and units after.
    headings = ([c[i].lower() if i < len(c) else "" for i in used] for _, c in rows[:start])
    headers = (names for names in headings if sum(map(bool, names[1:])) == len(used) - 1)
    names = next(headers, [""] * len(used))
    return Table(names, np.array([_parse(row, used, mark, pattern) for row in body]))
