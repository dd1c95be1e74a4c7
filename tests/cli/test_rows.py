"""The sample files as people save them, and the rows that come out."""

import csv
import datetime
import io
import json
import math
import unicodedata

import pytest
from support.guides import ROOT

from truetoken.files.formats import Records, guess_format
from truetoken.files.lines import FileError, open_source
from truetoken.files.reader import TextRows, survey
from truetoken.files.tables import Quoting
from truetoken.files.writer import RowWriter, TableStyle

SAMPLES = {
    kind: (ROOT / f"examples/sentences.{kind}").read_text(encoding="utf-8")
    for kind in ("txt", "csv", "jsonl")
}
TEXTS = SAMPLES["txt"].splitlines()
TABLE = list(csv.reader(io.StringIO(SAMPLES["csv"])))
OBJECTS = list(map(json.loads, SAMPLES["jsonl"].splitlines()))


def reader(kind, content, encoding=None, *, quoting=None, context_column=None, verbatim=False):
    data = content.encode() if isinstance(content, str) else content
    source = open_source(f"f.{kind}", io.BytesIO(data), encoding, verbatim)
    records = Records(source, guess_format(source, "text"), "text", quoting)
    return TextRows(records, context_column, verbatim)


def surveyed(*args, **settings):
    rows = reader(*args, **settings)
    return survey(rows, rows.records)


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
        ("csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a cell opens with a double quote"),
        ("csv", "id,kind\n1,text\n2,text\n", "line 1: no column is named 'text'"),
        ("json", '{"rows": [' + "1,\n" * 3000, "line 1: this record is too long"),
        ("csv", "text,text\na,b\n", "line 1: 2 columns"),
        ("csv", "id,text\n", "no rows"),
        ("csv", "", "is empty"),
        ("txt", "“Hello”\n".encode("utf-16-le"), "NUL bytes; .* --encoding utf-16-le"),
        ("csv", b"PK\x03\x04", "workbook"),
        ("jsonl", '{"text": 5}', "line 1: 'text' must be a text"),
        ("jsonl", '{"text": "\\ud800"}', "line 1: .* surrogate"),
        ("json", '[\n {\n  "text": "a"\n },\n {\n  "text" 1\n }\n]', "line 5: invalid JSON"),
        ("tsv", 'text\n"a\nb\nc"\n', "line 2: .* --quoting double or --quoting none"),
        ("parquet", b"PAR1\x15 cut short", "cannot be read as Parquet"),
        ("jsonl", "12\n", "line 1: expected an object"),
    ],
)
def test_a_fault_names_its_cause_and_line(kind, content, words):
    with pytest.raises(FileError, match=words):
        surveyed(kind, content)


@pytest.mark.parametrize(
    ("kind", "bad", "words"),
    [
        ("csv", "2,c, d", "3 cells, but the header on line 1 has 2"),
        ("jsonl", '{"text": "b",', "invalid JSON"),
        ("jsonl", '{"text": "b', "invalid JSON"),
        ("jsonl", '{"text":', "invalid JSON"),
        ("jsonl", '"text": "b"}', "invalid JSON"),
        ("jsonl", "oops", "invalid JSON"),
        ("jsonl", '{"body": "b"}', "no column"),
        ("jsonl", '{"text": 5}', "must be a text"),
    ],
)
def test_a_bad_row_has_its_own_error(kind, bad, words):
    header, good = ("id,text", "1,a") if kind == "csv" else ("", '{"text": "a"}')
    rows = list(reader(kind, "\n".join([header, good, bad, good, good, bad])))
    assert [(row.line, row.text) for row in rows] == list(enumerate(["a", "", "a", "a", ""], 2))
    assert [words in (row.error or "") for row in rows] == [False, True, False, False, True]


QUOTES = ['"It opens', 'a 5" disk', 'and closes."', '"Whole."', "two\nlines", "a\tb", '""']


@pytest.mark.parametrize("count", range(1, 5))
@pytest.mark.parametrize("layout", ["{0}\t{1}\n", "{1}\t{0}\n", "{0}\t{1}\t{0}\n"])
def test_a_tsv_with_no_quoting_keeps_its_rows_and_quotes(layout, count):
    content = "".join(layout.format(*row) for row in enumerate(["text", *QUOTES[:count]]))
    assert texts("tsv", content) == QUOTES[:count]


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("width", [1, 2, 3])
def test_quoted_tables_keep_theirs(delimiter, width):
    rows = [[text, "x", "y"][:width] for text in ["text", *QUOTES]]
    kind = "tsv" if delimiter == "\t" else "csv"
    assert texts(kind, table(rows, delimiter=delimiter)) == QUOTES


def test_what_is_assumed_of_quotes_is_said_and_can_be_set(caplog):
    content = 'id,text\n1,"a\n2,b\n3,c"\n'
    assert surveyed("csv", content).num_rows == 1
    assert "line 2: a quoted cell takes in lines that look like rows" in caplog.text
    assert texts("csv", content, quoting=Quoting.none) == ['"a', "b", 'c"']
    surveyed("tsv", 'id\ttext\n1\t"a"\n')
    assert "line 2: the quotes round a cell were removed" in caplog.text
    assert texts("tsv", 'text\n"a\nb"\n', quoting=Quoting.double) == ["a\nb"]
    assert texts("tsv", 'text\n"a" b\nc"\n') == ['"a" b', 'c"']


def test_verbatim_keeps_the_line_ends_inside_a_cell():
    content = 'id,text\r\n1,"a\r\nb\rc"\r\n2,d\r\n'
    assert texts("csv", content, verbatim=True) == ["a\r\nb\rc", "d"]
    assert texts("csv", content) == ["a\nb\nc", "d"]
    assert texts("txt", "a \r\nb\r", verbatim=True) == ["a ", "b"]


def test_missing_values_keep_their_rows(caplog):
    assert texts("csv", 'text\na\n""\nb\n') == ["a", "", "b"]
    rows = list(reader("jsonl", '{"text": NaN, "n": NaN}'))
    assert (rows[0].cells, rows[0].error) == ({"text": None, "n": None}, None)
    surveyed("csv", "id,text\n1,NA\n,\n")
    assert "line 2: NA may stand for a missing value" in caplog.text
    assert "line 3: rows with no values were left out" in caplog.text


def test_parquet_gives_cells_that_json_can_hold():
    import pyarrow.parquet

    day, file = datetime.date(2024, 2, 1), io.BytesIO()
    columns = {"Text": [*TEXTS, None], "day": [day] * 4, "x": [[math.nan, 1.5]] * 4}
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    rows = list(reader("", file.getvalue()))
    assert [row.text for row in rows] == [*TEXTS, ""]
    assert rows[0].cells == {"Text": TEXTS[0], "day": "2024-02-01", "x": [None, 1.5]}


def test_an_encoding_can_be_named():
    assert texts("csv", SAMPLES["csv"].encode("cp1252"), "cp1252") == TEXTS
    assert texts("txt", "a stray \0 byte") == ["a stray \0 byte"]
    assert texts("txt", "一二\n".encode("utf-16-le"), "utf-16-le") == ["一二"]
    assert texts("csv", SAMPLES["csv"].encode("utf-16"), "cp1252") == TEXTS
    with pytest.raises(FileError, match="not a known text encoding"):
        reader("csv", "a", "base64")


def test_tidying_is_reported_and_can_be_turned_off(caplog):
    surveyed("txt", "a\n b\nc \n")
    assert "f.txt, line 2 and 1 more: spaces around the text were removed" in caplog.text
    surveyed("csv", "\nTitle\nid,text\n1,a\n")
    assert "f.csv, line 2: what stands above the header was left out" in caplog.text
    assert texts("txt", " e\u0301\u00a0\n", verbatim=True) == [" e\u0301\u00a0"]
    [row] = reader("csv", "q,text\n a , b \n", context_column="q")
    assert (row.context, row.text) == ("a ", " b")


def test_cells_stay_text_in_a_spreadsheet_and_no_column_is_lost():
    cells = {"=h": "=1+1", "b": " @x", "c": "-3.5", "d": "-2+3", "e": "a\rb", "logprob": [1]}
    results = {"logprob": -0.0, "token_count": 2, "perplexity": 1.0}
    writer = RowWriter(TableStyle(","), list(cells), list(results), {})
    written = writer.header + writer.record(cells, results)
    assert list(csv.reader(io.StringIO(written.decode(), newline=""))) == [
        ["'=h", "b", "c", "d", "e", "logprob", "logprob_2", "token_count", "perplexity"],
        ["'=1+1", "' @x", "-3.5", "'-2+3", "a\rb", "[1]", "-0.0", "2", "1.0"],
    ]
