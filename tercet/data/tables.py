"""The rows of a CSV or TSV text, or of a workbook. Every cell stays text."""

import csv
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from tercet.data import limits
from tercet.data.rows import FIELDS, Names, Rows, plain_name
from tercet.messages import UserError, explain

HEADER_LINES = 30  # the header is looked for in so many
DELIMITERS = ",;\t|"
SENTENCE_ENDS = (*".?!", "\N{IDEOGRAPHIC FULL STOP}", "\N{FULLWIDTH QUESTION MARK}", "\N{ARABIC QUESTION MARK}")
Lines = Iterator[tuple[str, list[str]]]  # each row's place and cells

csv.field_size_limit(limits.ROW_CHARACTERS)


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _header_index(lines: list[list[str]], is_known: Callable[[list[str]], bool]) -> int | None:
    """Past any title: the first line that names a layout's fields, or else the first that is as wide as most."""
    widths = Counter(filter(None, (len(_filled(cells)) for cells in lines)))
    usual = max(widths, key=lambda width: (widths[width], width), default=None)
    named = [index for index, cells in enumerate(lines) if is_known(cells)]
    named.sort(key=lambda index: len(_filled(lines[index])) == 1)  # a title may be a field's name, such as "Question"
    wide = (index for index, cells in enumerate(lines) if usual and len(_filled(cells)) >= usual)
    return next(chain(named, wide), None)


def _check_is_header(place: str, cells: list[str], names: Names) -> None:
    """Any two names may head a table, so one without a header would lose its first row."""
    if names.is_header(cells) or names.columns.keys() & map(plain_name, cells):
        return
    if prose := [cell for cell in cells if cell.rstrip().endswith(SENTENCE_ENDS)]:
        raise UserError(
            f"{place}: {prose[0]!r:.60} reads like data, not a column's name; add a header such as prompt,response. "
            "If it is a name, say what it means with --columns"
        )


def _named(lines: Lines, known: Names) -> Rows:
    """`lines` begins with the header."""
    place, header = next(lines)
    _check_is_header(place, header, known)
    names = [plain_name(cell) for cell in header]
    if twice := [name for name, count in Counter(names).items() if count > 1 and name in FIELDS]:
        raise UserError(f"{place}: two columns are called {twice[0]!r}")
    for place, cells in lines:
        if _filled(cells[len(header) :]):
            raise UserError(f"{place}: more cells than the header has; put quotes around a cell that holds a separator")
        if _filled(cells) and cells != header:  # joined files repeat it
            yield (
                place,
                {name: cell for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False) if name},
            )


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.ROW_CHARACTERS + 1), ""), 1):
        if len(line) > limits.ROW_CHARACTERS:
            raise UserError(f"{name}, line {number}: {limits.TOO_LONG}")
        yield line


def delimited_rows(file: TextIO, name: str, names: Names, is_tsv: bool) -> Rows:
    from clevercsv import Detector  # slow to import

    def delimiter_of(line: str) -> str:
        dialect = Detector().detect(
            line[:2000].replace("\0", ""), delimiters="\t" if is_tsv and "\t" in line else DELIMITERS
        )
        return (dialect and dialect.delimiter) or ("\t" if is_tsv else ",")

    texts = bounded_lines(file, name)
    head = list(islice(texts, HEADER_LINES))
    # Prose is full of commas, so the delimiter is taken from the header alone.
    split = [next(csv.reader([line], delimiter=delimiter_of(line), skipinitialspace=True), []) for line in head]
    if (start := _header_index(split, names.is_header)) is None:
        return iter(())
    delimiter = delimiter_of(head[start])
    is_spaced = bool(re.search(f"{re.escape(delimiter)} ", head[start]))
    reader = csv.reader(chain(head[start:], texts), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)

    def lines() -> Lines:
        while True:
            place = f"{name}, line {start + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                fault = limits.TOO_LONG if "field limit" in str(error) else str(error)
                raise UserError(
                    f'{place}: {fault}; a cell that begins with " must end with one, and double any inside'
                ) from None
            if cells is None:
                return
            if sum(map(len, cells)) > limits.ROW_CHARACTERS:
                raise UserError(f"{place}: {limits.TOO_LONG}")
            yield place, cells

    return _named(lines(), names)


def _sheet_lines(sheet: Any, name: str) -> Lines:
    from openpyxl.utils.escape import unescape

    def text(cell: Any) -> str:
        if type(cell.value) is int and re.fullmatch("0+", cell.number_format):  # as the sheet shows it: 007
            return str(cell.value).zfill(len(cell.number_format))
        return "" if cell.value is None else unescape(str(cell.value)).replace("\r\n", "\n")

    sheet.reset_dimensions()  # some programs state a wrong size
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield f"{name}, row {number}", list(map(text, cells))


def workbook_rows(path: Path, names: Names, wanted: str | None) -> Rows:
    """Of the sheet that is `wanted`, or of the only one that holds data."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
        if size > limits.WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to more than {limits.WORKBOOK_BYTES:,} bytes, which is the limit")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:  # the library raises many kinds for a damaged file
        raise UserError(f"cannot read the workbook {path}: {explain(error)}") from None
    with closing(book):
        heads = {
            sheet.title: [cells for _, cells in islice(_sheet_lines(sheet, ""), HEADER_LINES)]
            for sheet in book.worksheets
            if sheet.title == wanted or (not wanted and sheet.sheet_state == "visible")
        }
        known = [title for title, head in heads.items() if any(map(names.is_header, head))]
        titles = known or [title for title, head in heads.items() if any(map(_filled, head))]
        if len(titles) != 1:
            raise UserError(f"name one sheet with data, as '{path}?sheet=NAME'; it has {', '.join(book.sheetnames)}")
        start = _header_index(heads[titles[0]], names.is_header)
        yield from _named(islice(_sheet_lines(book[titles[0]], str(path)), start, None), names)
