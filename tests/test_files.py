import csv
import gzip
import io
import json
import subprocess
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, read, write_rows

from tercet.data import json_files, limits
from tercet.messages import UserError

CELLS = [
    ["Où est le café, s\u2019il vous plaît ?", 'Près de l\u2019école.\nDites "merci"; voilà.'],
    ["007", "NA"],
    ["1e3", "null"],
]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in CELLS]
RECORDS = [{"messages": chat(*cells)} for cells in CELLS]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(str.strip)


def table(rows=CELLS, header=("prompt", "response"), above=(), **options):
    csv.writer(text := io.StringIO(), **options).writerows([*above, header, *rows])
    return text.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "plain.csv": table().encode(),
    "mark.csv": table().encode("utf-8-sig"),
    "windows.csv": table(lineterminator="\n").replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": table(lineterminator="\n").replace("\n", "\r").encode(),
    "semicolons.csv": table(delimiter=";").encode(),
    "hint.csv": ("sep=;\n" + table(delimiter=";")).encode(),
    "HEADERS.CSV": table(header=(" Prompt", "RESPONSE ")).encode(),
    "blanks.csv": table([[], CELLS[0], ["", ""], *CELLS[1:], []]).encode(),
    "title.csv": table(above=[["Support log, March", ""], []], delimiter=";").encode(),
    "field as title.csv": table(above=[["Question"]]).encode(),
    "own names.csv": table(header=("Kunde", "Berater"), above=[["Protokoll"]], delimiter=";").encode(),
    "index.csv": table([[n, *cells] for n, cells in enumerate(CELLS)], ("", "prompt", "response")).encode(),
    "tabs.tsv": table(delimiter="\t").encode(),
    "unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "windows.jsonl": JSONL.encode("cp1252"),
    "list.jsonl": json.dumps(ROWS).encode(),
    "indented.json": "".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name, "demonstrations")[0] == RECORDS


def test_a_form_whose_columns_are_questions_is_read_once_they_are_named(tmp_path):
    (path := tmp_path / "form.csv").write_bytes(table(header=("Asked?", "Replied?")).encode())
    assert read(path, "demonstrations", columns=["Asked?=prompt", "Replied?=response"])[0] == RECORDS


def test_a_null_character_in_a_cell_is_text(tmp_path):
    (tmp_path / "rows.csv").write_bytes(b"text,label\na\0b,1\n")
    assert read(tmp_path / "rows.csv", "texts")[0] == [{"text": "a\0b", "label": "1"}]


def test_a_workbook_is_read_from_the_sheet_with_data(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Log")
    for cells in [["A title"], [], ["Prompt", "Response"], CELLS[0], [], [7, "NA"], CELLS[2]]:
        sheet.append(cells)
    sheet["A6"].number_format = "000"
    book.save(path := tmp_path / "rows.xlsx")
    assert read(path, "demonstrations")[0] == RECORDS
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(UserError, match="name one sheet"):
        read(path, "demonstrations")
    assert read(f"{path}?sheet=Log", "demonstrations")[0] == RECORDS


def test_a_folder_mixes_files_and_keeps_its_test_split_apart(tmp_path):
    (tmp_path / "a.csv").write_bytes(FILES["semicolons.csv"])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "b.parquet")
    (tmp_path / "LICENSE.txt").write_text("Some words.")
    assert read(tmp_path, "demonstrations")[0] == RECORDS * 2
    (splits := tmp_path / "splits").mkdir()
    write_rows(splits / "train.jsonl", ROWS[:2])
    write_rows(splits / "test.jsonl", ROWS[2:])
    assert [read(f"{splits}{query}", "demonstrations")[0] for query in ("", "?split=test")] == [
        RECORDS[:2],
        RECORDS[2:],
    ]


@pytest.mark.parametrize("between", ["\n", "\r\n", " \n\n"])
@pytest.mark.parametrize("prompts", [["Name a fruit"], ["Hi, Bob", "Well, what is rain?", 'Say "hi", twice']])
def test_a_text_file_has_a_prompt_a_line(tmp_path, prompts, between):
    (path := tmp_path / "prompts.txt").write_bytes(f"\n{between.join(prompts)}\n\n".encode())
    assert read(path, "prompts")[0] == [{"prompt": prompt} for prompt in prompts]


def test_a_text_file_may_be_a_table_and_is_refused_where_its_prompts_may_have_several_lines(tmp_path):
    (path := tmp_path / "rows.txt").write_text(table(), encoding="utf-8")
    assert read(path, "demonstrations")[0] == RECORDS
    path.write_text("text\tlabel\nHello\tfine\n")
    assert read(path, "texts")[0] == [{"text": "Hello", "label": "fine"}]
    path.write_text("Sum this up:\nIt rained.\n\nName a fruit\n")
    with pytest.raises(UserError, match="line 4: only some lines have a blank one between them"):
        read(path, "prompts")


def test_cells_stay_text_in_a_set_with_subsets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: one\n  data_files: one.csv\n---\n")
    (tmp_path / "one.csv").write_text(table(CELLS[1:]))
    assert read(f"{tmp_path}?subset=one", "demonstrations")[0] == RECORDS[1:]


@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_gives_back_its_cells(tmp_path_factory, cells, delimiter, encoding):
    (path := tmp_path_factory.getbasetemp() / "cells.csv").write_bytes(
        table(cells, ("text", "label"), delimiter=delimiter).encode(encoding)
    )
    assert read(path, "texts")[0] == [{"text": text, "label": label} for text, label in cells]


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False) | st.none()), min_size=2),
    st.integers(1, 40),
    st.booleans(),
)
def test_json_reads_the_same_in_pieces_of_any_size(rows, piece, as_list):
    text = json.dumps(rows, indent=1) if as_list else "\n".join(map(json.dumps, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "PIECE", piece)
        places, found = zip(*json_files.json_rows(io.StringIO(text), "f"), strict=True)
    assert list(found) == rows
    assert as_list or places[-1] == f"f, line {len(rows)}"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"text,label\na, b,1\n", "line 2: more cells than the header"),
        ("a.csv", b'text,label\n"a,1\nb,0\n', "line 2: unexpected end of data"),
        ("a.csv", b"text,Text\na,b\n", "two columns are called 'text'"),
        ("a.csv", b"Name the capital of France,Paris\nAnd of Spain,Madrid\n", "no known layout"),
        ("a.csv", b"Capital of France?,Paris\nOf Spain?,Madrid\n", "line 1: 'Capital of France.' reads like data"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "not valid JSON"),
        ("a.jsonl", b'{"text": "caf\xc3\xa9 d\xc3\xa9j\xc3\xa0"}\n' * 9 + b'{"text": "caf\xe9"}\n', "not all utf-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "not a whole gzip file"),
        ("a.xlsx", b"prompt", "cannot read the workbook"),
        ("a.parquet", b"prompt", "cannot read"),
        ("a.xls", b"prompt", "save it as"),
    ],
    ids=range(11),
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name, "prompts")


CAPPED = """
import resource, sys
from tercet.cli import main
import tercet.data.converting, clevercsv
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        main(["data", "convert", path, "--as", "comparisons"])
    except SystemExit as stop:
        print(stop.code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps a process with Linux's limits")
def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    gigabytes = gzip.compress(b"a" * 2**24) * 200
    files = {
        "long.jsonl.gz": gzip.compress(b'{"prompt": "') + gigabytes,
        "long.csv.gz": gzip.compress(b"prompt\n") + gigabytes,
        "open.csv.gz": gzip.compress(b'prompt\n"') + gzip.compress((b"a" * 1023 + b"\n") * 2**14) * 200,
        "deep.jsonl": b'{"prompt": "q", "x": ' + b"[" * 101 + b"]" * 101 + b"}",
        "deeper.json": b"[" * 10**6,
        "many.jsonl": json.dumps({"prompt": "q", "responses": ["a"] * 10**5, "ranks": [0] * 10**5}).encode(),
        "spread.csv": b"prompt,response,score\n" + b"q,a,1\n" * (limits.RESPONSES + 1),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    lines = subprocess.check_output([sys.executable, "-c", CAPPED, *files], cwd=tmp_path, text=True).splitlines()
    expected = [limits.TOO_LONG] * 3 + [limits.TOO_DEEP] * 2 + [limits.TOO_MANY] * 2
    assert [cause in line for cause, line in zip(expected, lines, strict=True)] == [True] * len(files), lines
