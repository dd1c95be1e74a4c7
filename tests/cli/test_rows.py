"""The sample files as people save them, and the rows that come out."""

import csv
import io
import json
import unicodedata

import pytest
from guides import ROOT

from truetoken.cli.rows.lines import FileError, open_source
from truetoken.cli.rows.reader import RowReader
from truetoken.cli.rows.records import Format, guess_format
from truetoken.cli.rows.writer import RowWriter

SAMPLES = {
    kind: (ROOT / f"examples/sentences.{kind}").read_text(encoding="utf-8")
    for kind in ("txt", "csv", "jsonl")
}
TEXTS = SAMPLES["txt"].splitlines()
TABLE = list(csv.reader(io.StringIO(SAMPLES["csv"])))
OBJECTS = list(map(json.loads, SAMPLES["jsonl"].splitlines()))


def reader(kind, content, encoding=None, **settings):
    data = content.encode() if isinstance(content, str) else content
    source = open_source(f"f.{kind}", io.BytesIO(data), encoding)
    settings = {"column": "text", "context_column": None, "verbatim": False, **settings}
    return RowReader(source=source, format=guess_format(source, settings["column"]), **settings)


def texts(*args, **settings):
    return [row.text for row in reader(*args, **settings)]


def table(rows=TABLE, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize(
    "change",
    [
        *(
            lambda text, codec=codec: text.encode(codec)
            for codec in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n \n\n"),
        lambda text: text.replace("\n", "\n\ufeff") + "\x1a",
        lambda text: text.rstrip(),
        lambda text: f"```csv\n{text}```\n",
        lambda text: text.replace("text", "TEXT "),
        lambda text: text.replace("at nine.", "at\u00a0nine. "),
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_any_file_gives_the_clean_texts(kind, change):
    assert texts(kind, change(SAMPLES[kind])) == TEXTS


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("CSV", table(delimiter=";")),
        ("csv", "sep=|\n" + table(delimiter="|", quoting=csv.QUOTE_ALL)),
        ("txt", table(delimiter="\t").encode("utf-16")),
        ("csv", 'Text\nExported: Monday, "late"\n\n' + table() + ",,\n"),
        ("csv", table([*row, ""] for row in TABLE)),
        ("csv", SAMPLES["csv"].replace(",text,", ", text, ").replace('2,"', '2, "')),
        ("csv", "text\n" + SAMPLES["txt"]),
        ("", table()),
        ("", SAMPLES["jsonl"]),
        ("json", json.dumps(OBJECTS)),
        ("json", json.dumps(OBJECTS, indent=2)),
        ("jsonl", SAMPLES["jsonl"].replace("}", ', "n": [1,], }')),
        ("jsonl", "// notes\n" + SAMPLES["jsonl"].replace("\n", ",\n")),
        ("jsonl", "\n".join(map(json.dumps, TEXTS))),
    ],
)
def test_other_layouts_give_the_clean_texts(kind, content):
    assert texts(kind, content) == TEXTS


@pytest.mark.parametrize(
    ("kind", "content", "words"),
    [
        ("csv", SAMPLES["csv"].encode("cp1252"), "line 2: .* --encoding cp1252"),
        ("csv", "Title\nid,body\n1,a\n", "line 2: no column is named 'text', only 'id', 'body'"),
        ("csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells, but the header on line 1 has 2"),
        ("csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a cell opens with a double quote"),
        ("csv", "id,kind\n1,text\n2,text\n", "line 1: no column is named 'text'"),
        ("json", '{"rows": [' + "1,\n" * 3000, "line 1: this record is too long"),
        ("csv", "text,text\na,b\n", "line 1: 2 columns"),
        ("csv", "id,text\n", "no rows"),
        ("csv", "", "is empty"),
        ("txt", "“Hello”\n".encode("utf-16-le"), "zero bytes; .* --encoding utf-16-le"),
        ("csv", b"PK\x03\x04", "workbook"),
        ("jsonl", '{"text": "a"}\n{"text": "b",\n{"text": "c"}\n', "line 2: invalid JSON"),
        ("jsonl", '{"text": "a"}\n\n{"text": ', "line 3: .* ends inside"),
        ("jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no column"),
        ("jsonl", '{"text": 5}', "line 1: 'text' must be a text"),
        ("jsonl", '{"text": "\\ud800"}', "line 1: .* surrogate"),
        ("jsonl", "12\n", "line 1: expected an object"),
    ],
)
def test_a_fault_names_its_cause_and_line(kind, content, words):
    with pytest.raises(FileError, match=words):
        reader(kind, content).survey()


def test_an_encoding_can_be_named():
    assert texts("csv", SAMPLES["csv"].encode("cp1252"), "cp1252") == TEXTS
    assert texts("txt", "一二\n".encode("utf-16-le"), "utf-16-le") == ["一二"]
    assert texts("csv", SAMPLES["csv"].encode("utf-16"), "cp1252") == TEXTS
    with pytest.raises(FileError, match="not a known text encoding"):
        reader("csv", "a", "base64")


def test_tidying_is_reported_and_can_be_turned_off(caplog):
    reader("txt", "a\n b\nc \n").survey()
    assert "f.txt, line 2 and 1 more: spaces around the text were removed" in caplog.text
    reader("csv", "\nTitle\nid,text\n1,a\n").survey()
    assert "f.csv, line 2: what stands above the header was left out" in caplog.text
    assert texts("txt", " e\u0301\u00a0\n", verbatim=True) == [" e\u0301\u00a0"]
    [row] = reader("csv", "q,text\n a , b \n", context_column="q")
    assert (row.context, row.text) == ("a ", " b")


def test_cells_stay_text_in_a_spreadsheet_and_no_column_is_lost():
    cells = {"=h": "=1+1", "b": " @x", "c": "-3.5", "d": "-2+3", "e": "a\rb", "logprob": [1]}
    out = io.BytesIO()
    RowWriter(out, Format.csv, list(cells), with_bom=False).write(cells, -0.0, 2)
    assert list(csv.reader(io.StringIO(out.getvalue().decode(), newline=""))) == [
        ["'=h", "b", "c", "d", "e", "logprob", "logprob_2", "token_count", "perplexity"],
        ["'=1+1", "' @x", "-3.5", "'-2+3", "a\rb", "[1]", "-0.0", "2", "1.0"],
    ]
