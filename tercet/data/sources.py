"""Raw rows, each with its place, from a file, a folder, a hub id or the starter set."""

import gzip
import io
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import parse_qsl

import chardet

from tercet.data import starter
from tercet.data.json_files import json_rows
from tercet.data.rows import Names, Rows, plain_name
from tercet.data.tables import DELIMITERS, bounded_lines, delimited_rows, workbook_rows
from tercet.messages import UserError, explain, say

HUB_OPTIONS = {"subset": "name", "split": "split", "data_dir": "data_dir", "revision": "revision"}
OPTIONS = (*HUB_OPTIONS, "sheet", "encoding")
FILE_ENDINGS = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz", ".xlsx"}
UNREAD_ENDINGS = {".xls", ".ods", ".numbers", ".zip", ".docx", ".pdf"}
# Those that Windows and spreadsheets write. Each further one is a further way to guess wrong.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp932", "cp949", "gb18030", "big5hkscs"]
ENCODINGS += [f"cp{page}" for page in range(1250, 1257)]
SAMPLE_BYTES = 2**24
Options = dict[str, str]


def _encoding(sample: bytes, path: Path) -> str:
    guess = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS)["encoding"]
    if guess and guess.lower().startswith("utf"):
        return guess
    # One stray byte in a UTF-8 file should be an error, and not garble all the rest.
    plain, valid = (len(sample.decode(codec, "ignore").encode()) for codec in ("ascii", "utf-8"))
    if not guess or valid - plain >= 3 * (len(sample) - valid):
        return "utf-8"
    say(f"reading {path} as {guess}; if that is wrong, add ?encoding=NAME")
    return guess


@contextmanager
def _text_file(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Unpacked and decoded, with every kind of line end as \\n."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if not file.seekable():  # a pipe
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
            file.seek(0)
        try:
            file = gzip.GzipFile(fileobj=file, mode="rb") if path.suffix.lower() == ".gz" else file
            encoding = encoding or _encoding(file.read(SAMPLE_BYTES), path)
            file.seek(0)
            yield io.TextIOWrapper(file, encoding)
        except (UnicodeError, LookupError):
            raise UserError(f"{path} is not all {encoding} text; save it as UTF-8, or add ?encoding=NAME") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is not a whole gzip file: {error}") from None


def _numbered(name: str | Path, rows: Iterable[Any]) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _paragraphs(file: TextIO, name: str) -> Rows:
    lines = enumerate(bounded_lines(file, name), 1)
    for is_blank, run in groupby(lines, lambda line: not line[1].strip()):
        if not is_blank:
            numbers, texts = zip(*run, strict=True)
            yield f"{name}, line {numbers[0]}", {"text": "".join(texts).removesuffix("\n")}


def _prompt_lines(file: TextIO, name: str) -> Rows:
    say(f"reading {name} as a prompt a line; if it is a table, call it .csv")
    last, gaps = 0, set()
    for number, line in enumerate(bounded_lines(file, name), 1):
        if line.strip():
            gaps |= {number > last + 1} if last else set()
            if len(gaps) > 1:
                raise UserError(
                    f"{name}, line {number}: only some lines have a blank one between them; "
                    "take those out, or use JSONL for prompts of several lines"
                )
            last = number
            yield f"{name}, line {number}", {"prompt": line.strip()}


def _is_table(start: str, names: Names) -> bool:
    """A spreadsheet calls its tab-separated files .txt. Commas alone prove nothing, since prose has them."""
    lines = start.splitlines()
    return any("\t" in line.strip() or names.is_header(re.split(f"[{DELIMITERS}]", line)) for line in lines)


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        yield from _numbered(path, (row for batch in file.iter_batches(256) for row in batch.to_pylist()))
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path}: {explain(error)}") from None


def _file_rows(path: Path, kind: str, names: Names, options: Options) -> Rows:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending in UNREAD_ENDINGS:
        raise UserError(f"cannot read {path}: save it as JSONL, JSON, CSV, TSV, xlsx or Parquet")
    if ending == ".parquet":
        yield from _parquet_rows(path)
    elif ending == ".xlsx":
        yield from workbook_rows(path, names, options.get("sheet"))
    else:
        with _text_file(path, options.get("encoding")) as file:
            start = file.read(1000).lstrip()
            file.seek(0)
            first = start.partition("\n")[0]
            if ending == ".txt" and kind == "texts" and not ("\t" in first and names.is_header(first.split("\t"))):
                yield from _paragraphs(file, str(path))
            elif ending not in (".csv", ".tsv") and (ending.endswith(("json", "jsonl")) or start[:1] in "[{"):
                yield from json_rows(file, str(path))
            elif ending == ".txt" and not _is_table(start, names):
                yield from _prompt_lines(file, str(path))
            else:
                yield from delimited_rows(file, str(path), names, is_tsv=ending == ".tsv")


def _library_rows(name: str, options: Options) -> Rows:
    import datasets  # slow to import, and files do without it

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load, even of a local folder
    asked = {"split": "train"} | {HUB_OPTIONS[key]: value for key, value in options.items() if key in HUB_OPTIONS}
    try:
        if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            table = datasets.load_from_disk(name)
            return _numbered(name, table[asked["split"]] if isinstance(table, dict) else table)
        table = datasets.load_dataset(name, **asked)
        if table.info.builder_name == "csv":  # again, or "007" would be 7 and "NA" nothing
            as_text = datasets.Features(dict.fromkeys(table.column_names, datasets.Value("string")))
            table = datasets.load_dataset(name, features=as_text, na_filter=False, **asked)
    except Exception as error:  # the library raises many kinds, for a bad name as for a dead network
        raise UserError(f"cannot load the data {name}: {explain(error.__cause__ or error)}") from None
    return _numbered(name, table)


def _folder_rows(folder: Path, kind: str, names: Names, options: Options) -> Rows:
    """Every data file in it; or those of one split, if files are named for splits."""
    card = folder / "README.md"
    if "subset" in options or (card.is_file() and b"\nconfigs:" in card.read_bytes()) or any(folder.rglob("*.arrow")):
        return _library_rows(str(folder), options)
    from datasets.data_files import DataFilesList, EmptyDatasetError, get_data_patterns

    root, split = (folder / options.get("data_dir", "")).resolve(), options.get("split", "train")
    try:
        patterns = get_data_patterns(str(root))
    except EmptyDatasetError:
        raise UserError(f"{root} holds no data files") from None
    if split not in patterns:
        raise UserError(f"{folder} has no {split} files; add ?split= and one of {', '.join(map(str, patterns))}")
    found = sorted(map(Path, DataFilesList.from_patterns(patterns[split], str(root))))
    endings = FILE_ENDINGS if kind == "texts" else FILE_ENDINGS - {".txt"}
    files = [path for path in found if path.suffix.lower() in endings and not path.name.startswith("~$")]
    if len(patterns) > 1 or patterns[split] != ["**"]:
        say(f"reading the {split} files of {folder}: {', '.join(path.name for path in files[:5])}")
    return chain.from_iterable(_file_rows(path, kind, names, options) for path in files)


def _open(name: str, kind: str, names: Names, options: Options) -> Rows:
    path = Path(name)
    if name in starter.NAMES and not path.is_file():
        return _numbered(name, starter.rows(name, kind))
    if path.exists():
        return (_folder_rows if path.is_dir() else _file_rows)(path, kind, names, options)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or path.suffix.lower() in FILE_ENDINGS | UNREAD_ENDINGS:
        raise UserError(f"no such file: {name}")
    from tercet.hub import cached_if_offline  # slow to import

    with cached_if_offline():
        return _library_rows(name, options)


def _matching(rows: Rows, name: str, wanted: Options) -> Rows:
    for index, (place, row) in enumerate(rows):
        cells = {plain_name(column): str(value) for column, value in row.items()} if isinstance(row, dict) else {}
        if not index and (missing := [column for column in wanted if plain_name(column) not in cells]):
            raise UserError(f"{name} has no column {missing[0]!r}")
        if all(cells.get(plain_name(column)) == value for column, value in wanted.items()):
            yield place, row


def read_rows(source: str, kind: str, names: Names | None = None) -> Rows:
    """`source` may end in ?NAME=VALUE&...: one of OPTIONS, or a column and the value that a row must have."""
    name, _, query = (source, "", "") if Path(source).exists() else source.partition("?")
    wanted = dict(parse_qsl(query))
    rows = _open(name, kind, names or Names(), {key: wanted.pop(key) for key in OPTIONS if key in wanted})
    return _matching(rows, name, wanted) if wanted else rows
