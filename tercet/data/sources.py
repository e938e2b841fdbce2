"""Raw rows, each with its place, from a file, a folder, a hub id or the starter set."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from tercet.data import oasst, starter
from tercet.messages import UserError, explain

Rows = Iterator[tuple[str, Any]]

HUB_OPTIONS = {"subset": "name", "split": "split", "data_dir": "data_dir", "revision": "revision"}
TABLE_FORM = "separate cells by commas (by tabs in a .tsv file), and put quotes around a cell that holds one"
FILE_ENDINGS = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz", ".xlsx"}


def _decode(data: bytes, path: Path, line: int) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{place}: not valid JSON ({error.msg}: column {error.colno})") from None
    except RecursionError:
        raise UserError(f"{path}, line {line}: nested too deeply") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def json_rows(path: Path) -> Rows:
    with path.open("rb") as file:
        if file.peek().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[") and path.suffix.lower() == ".json":
            for number, row in enumerate(_decode(file.read(), path, 1), 1):
                yield f"{path}, row {number}", row
        for number, line in enumerate(file, 1):
            if line.strip():
                yield f"{path}, line {number}", _decode(line.rstrip(), path, number)


def _table_rows(path: Path) -> Rows:
    """Cells stay text, and an empty one counts as absent."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", strict=True)
        try:
            for row in reader:
                place = f"{path}, line {reader.line_num}"
                if any(row.pop(None, ())):
                    raise UserError(f"{place}: more cells than the header has; {TABLE_FORM}")
                if cells := {name.strip().lower(): cell for name, cell in row.items() if cell and not cell.isspace()}:
                    yield place, cells
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.reader.line_num}: {error}") from None
        except UnicodeDecodeError:
            raise UserError(f"{path}: not UTF-8 text; save the file as UTF-8") from None


def _library_rows(name: str, path: str, **options: str) -> Rows:
    import datasets  # slow to import, and JSON files do without it

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load, even of a local file
    try:
        table = datasets.load_dataset(path, **{"split": "train", **options})
    except Exception as error:  # the library raises many kinds, for a bad name as for a dead network
        raise UserError(f"cannot load the data {name}: {explain(error.__cause__ or error)}") from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(table, 1))


def _open(name: str, kind: str, options: dict[str, str]) -> Rows:
    path = Path(name)
    if name in starter.NAMES and not path.is_file():
        return ((f"{name}, row {number}", row) for number, row in enumerate(starter.rows(name, kind), 1))
    if path.exists() and not path.is_dir():  # a pipe too
        if path.suffix.lower() == ".parquet":
            return _library_rows(name, "parquet", data_files=name)
        if path.suffix.lower() in (".csv", ".tsv"):
            return _table_rows(path)
        if path.suffix.lower() == ".txt" and kind == "texts":
            return _library_rows(name, "text", data_files=name, sample_by="paragraph", encoding="utf-8-sig")
        if path.suffix.lower() in FILE_ENDINGS - {".jsonl", ".ndjson", ".json", ".txt"}:
            raise UserError(f"cannot read {name}: Tercet reads JSONL, JSON, CSV, TSV and Parquet files")
        return json_rows(path)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix.lower() not in FILE_ENDINGS
    if not path.is_dir() and not is_hub_id:
        raise UserError(f"no such file: {name}")
    return _library_rows(name, name, **options)


def read_rows(source: str, kind: str) -> Rows:
    """`source` may end in ?split=...&subset=...&data_dir=...; any other name=value keeps matching rows."""
    name, _, query = (source, "", "") if Path(source).exists() else source.partition("?")
    wanted = dict(parse_qsl(query))
    options = {option: wanted.pop(key) for key, option in HUB_OPTIONS.items() if key in wanted}
    rows = _open(name, kind, options)
    first = list(islice(rows, 1))
    columns = first[0][1].keys() if first and isinstance(first[0][1], dict) else set()
    if missing := wanted.keys() - columns:
        raise UserError(f"{name} has no column {missing.pop()!r}")
    rows = (
        (place, row)
        for place, row in chain(first, rows)
        if all(isinstance(row, dict) and str(row.get(column)) == value for column, value in wanted.items())
    )
    return oasst.rankings(rows) if columns >= oasst.FIELDS else rows
