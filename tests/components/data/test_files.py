"""Files as people save them, and the limits on them."""

import csv
import gzip
import io
import json
import os
import random
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from pawl.components.data.readers import json_rows
from pawl.components.data.tables import read_table
from pawl.components.errors import InputError
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import MAX_DEPTH, MAX_ROW_BYTES
from tests.tiny import write_rows

ROWS = [
    {"prompt": 'caf\u00e9, \u2028 "one";\ttwo\n\nthree ', "answer": "007"},
    {"prompt": "NA", "answer": "1/2"},
    {"prompt": " null", "answer": "1.50"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def as_csv(delimiter=",", **options):
    text = io.StringIO()
    table = [list(ROWS[0]), *(row.values() for row in ROWS)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(table)
    return text.getvalue()


SAVED = {
    "lines.jsonl": "\n".join(LINES),
    "blank-lines.jsonl": "\n\n".join(["", *LINES, " "]),
    "lines.json": "\n".join(LINES),
    "array.json": json.dumps(ROWS, indent=2),
    "one-line.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "spanning.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.CSV": as_csv(),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(";"),
    "stated.csv": "sep=|\n" + as_csv("|"),
    "titled.csv": "Sums, set 2;\nPrompt;\n;\n" + as_csv(";") + ";\n\n",
    "joined.csv": as_csv().replace("NA,", "prompt,answer\nNA,"),
    "tabs.tsv": as_csv("\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    clean = read_table(write_rows(tmp_path / "clean.jsonl", ROWS)).digest()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for line_end, suffix, pack in (("\n", "", bytes), ("\r\n", "", bytes), ("\r", ".gz", gzip.compress)):
            path = tmp_path / f"{name}{suffix}"
            path.write_bytes(pack(SAVED[name].replace("\n", line_end).encode(encoding)))
            assert (list(read_table(path)), read_table(path).digest()) == (ROWS, clean)


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Prompt\na; b | c\n", {"Prompt": "a; b | c"}),
        ('prompt, answer\na, "b, c"\n', {"prompt": "a", "answer": "b, c"}),
        (",prompt,\n0,a,\n", {"prompt": "a"}),
        ("Made on 1,2\nask;Own Name\na,b;c\n", {"ask": "a,b", "Own Name": "c"}),
    ],
)
def test_the_header_decides_how_a_csv_file_is_read(tmp_path, text, row):
    (tmp_path / "a.csv").write_text(text)
    assert list(read_table(tmp_path / "a.csv", Columns("own_name"))) == [row]


def test_an_array_is_read_whole_wherever_its_chunks_end(tmp_path, monkeypatch):
    chooser = random.Random(0)
    values = [True, None, -1.5e-7, 2**70, '\U0001f600\\"]', "x" * 90, [], {"a": [{}]}]
    rows = [{str(key): chooser.choice(values) for key in range(chooser.randrange(4))} for _ in range(50)]
    (tmp_path / "a.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    for size in range(1, 30):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        table = read_table(tmp_path / "a.json")
        assert (list(table), table.where(49)) == (rows, f"{tmp_path / 'a.json'}, line 51")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("jsonl", b'{"a": 1}\n\n{"a": ', "line 3: not valid JSON"),
        ("jsonl", b'{"a": 1}\n"text"', "line 2: a row must be a JSON object"),
        ("jsonl", b'{"a": 1}\n{"a": "caf\xe9"}', "line 2: .*UTF-8"),
        ("jsonl", '{"a": 1}'.encode("utf-16-le"), "NUL bytes"),
        ("jsonl", b"\n", "has no rows"),
        ("json", b'[{"a": 1},\n 3]', "line 2: a row must be"),
        ("json", b'[{"a": 1},\n{"a":\n x}]', "line 3: not valid JSON"),
        ("json", b'[{"a": 1}\n{"a": 2}]', "line 2: .*expected ','"),
        ("json", b'[{"a": 1},\n', "line 2: not valid JSON"),
        ("csv", b'prompt,answer\n"a\nb",1\nc,d,2\n', "line 4: has 3 values"),
        ("csv", b"prompt,answer\na\n", "line 2: has 1 values"),
        ("csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted value does not end"),
        ("csv", b"prompt,answer\ncaf\xe9,1\n", "line 2: .*UTF-8"),
        ("csv", b"prompt,prompt\na,b\n", "line 1: two columns"),
        ("csv", b"prompt,answer\n", "has no rows"),
        ("jsonl.gz", gzip.compress(b'{"a": 1}\n' * 9)[:-9], "cut short"),
        ("parquet", b"prompt,answer\n", "not readable as Parquet"),
        ("xlsx", b"PK", "convert it"),
    ],
    ids=range(18),
)
def test_a_malformed_file_is_reported_with_its_place(tmp_path, name, content, message):
    (tmp_path / f"bad.{name}").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.{name}.*{message}"):
        list(read_table(tmp_path / f"bad.{name}"))


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [("jsonl", b'{}\n{"a": "', b"x"), ("json", b'[\n{"a": "', b"x"), ("csv", b'prompt\n"', b"x" * 1023 + b"\n")],
    ids=range(3),
)
def test_a_row_that_never_ends_is_refused_without_reading_on(tmp_path, name, start, unit):
    block = gzip.compress(unit * (MAX_ROW_BYTES // len(unit)), 1)
    (tmp_path / f"a.{name}.gz").write_bytes(gzip.compress(start) + block * 256)  # Four gigabytes.
    began = time.process_time()
    with pytest.raises(InputError, match="line 2: too large"):
        read_table(tmp_path / f"a.{name}.gz")
    assert time.process_time() - began < 5


@pytest.mark.parametrize("template", ['{}\n{"a": %s}', '[{},\n{"a": %s}]'])
def test_nesting_is_limited(tmp_path, template):
    def read(depth):
        (tmp_path / "a.json").write_text(template % ("[" * (depth - 1) + "]" * (depth - 1)))
        return list(read_table(tmp_path / "a.json"))

    assert len(read(MAX_DEPTH)) == 2
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(InputError, match="line 2: nested more than 64"):
            read(depth)


def test_parquet_rows_do_not_take_on_their_neighbours_keys(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "007"}], "tools": [{"parameters": {"x": 1}}]},
        {"prompt": [{"role": "user", "content": "NA", "name": "me"}], "tools": [{"parameters": {"y": 2**60}}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=1)
    table = read_table(tmp_path / "a.parquet")
    assert (list(table), table.where(1)) == (rows, f"{tmp_path / 'a.parquet'}, row 2")


def test_a_folder_or_a_glob_is_its_files_in_order_of_name(tmp_path):
    folder = tmp_path / "rows [1]"
    for name in ("b/c.jsonl", "a.jsonl", ".hidden/d.jsonl", "README.md"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [{"prompt": name}])
    (folder / "a2.csv").write_text("prompt\na2.csv\n")
    table = read_table(folder)
    assert [row["prompt"] for row in table] == ["a.jsonl", "a2.csv", "b/c.jsonl"]
    assert table.where(1) == f"{folder / 'a2.csv'}, line 2"
    assert [row["prompt"] for row in read_table(tmp_path / "rows*/**/*.jsonl")] == ["a.jsonl", "b/c.jsonl"]
    with pytest.raises(InputError, match="no file matches"):
        read_table(tmp_path / "*.parquet")


def test_rows_of_any_size_are_the_same_in_order_and_by_index(tmp_path):
    rows = [{"a": "\u00e9" * size} for size in random.Random(0).choices([0, 900, 30_000], k=60)]
    table = read_table(write_rows(tmp_path / "a.jsonl", rows))
    assert list(table) == [table[index] for index in range(60)] == rows


def test_rows_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as stream:
        stream.write("\n".join(map(json.dumps, ROWS)))
        stream.close()
        assert list(read_table(Path(f"/dev/fd/{reading}"))) == ROWS


def test_editing_a_file_does_not_change_the_rows_that_were_opened(tmp_path):
    table = read_table(write_rows(tmp_path / "a.jsonl", ROWS))
    write_rows(tmp_path / "a.jsonl", ROWS[::-1])
    assert list(table) == ROWS


@pytest.mark.parametrize(
    ("below", "left_out"),
    [
        ("Total;1204,5", 1),
        ("GRAND TOTAL:;1.204,50", 1),
        ("Gesamtergebnis;1 205", 1),
        ("Total;", 1),
        ("Summe;=SUMME(B2:B4)", 1),
        ("---;---\nSum;1204,5\nAverage;401,5\nCount;3", 4),
        ("Subtotal;1204,5\nd;7\ne;2\nSubtotal;9\nTotal;1213,5", 3),
        ("Algebra Total;1204,5", 1),
        ("Total: 3 questions;\nSource: the 2024 exam;", 2),
        ("Note: it is odd. Which?;\nd;1", 0),
        ("mean;4", 0),
        ("total;5\nd;1", 0),
        ("total;insgesamt", 0),
        ("Total of 1200 and 4,5?;1204,5", 0),
    ],
)
def test_a_spreadsheets_totals_are_not_rows(tmp_path, below, left_out):
    (tmp_path / "a.csv").write_text(f"prompt;answer\na;1\nb;3,5\nc;1200\n{below}\n")
    table = read_table(tmp_path / "a.csv")
    assert (len(table), table.files[0].delimiter) == (3 + len(below.splitlines()) - left_out, ";")
    assert [f"left out {left_out} rows" in note and "line 5" in note for note in table.notes()] == [True] * (
        left_out > 0
    )


@pytest.mark.parametrize(
    "text",
    [
        "prompt,city\n(text),[name]\n{}",
        "prompt,city\n,-\n{}",
        "prompt,city\n{}Total,2\n",
        "prompt,city\n{}Total,\n",
        "```csv\nprompt,city\n{}```\n",
    ],
)
def test_what_surrounds_a_table_without_numbers_is_not_rows(tmp_path, text):
    (tmp_path / "a.csv").write_text(text.format("Norway,Oslo\nPeru,Lima\n"))
    assert [row["city"] for row in read_table(tmp_path / "a.csv")] == ["Oslo", "Lima"]


def test_a_last_row_that_may_be_a_stale_total_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\na,1\nb,2\nTotal,7\n,\n")
    with pytest.raises(InputError, match="line 4: 'Total 7' looks like a total"):
        read_table(tmp_path / "a.csv")


def test_a_name_that_ends_in_gz_may_be_parquet_in_gzip_or_gzip_in_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet.gz", compression="gzip")
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet.gz").read_bytes()))
    assert list(read_table(tmp_path)) == ROWS * 2
