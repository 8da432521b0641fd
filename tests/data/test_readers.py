"""JSON, CSV and parquet files give the same rows, in any order and in little memory."""

import csv
import gzip
import hashlib
import io
import json
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cachetools import LRUCache
from hypothesis import given
from hypothesis import strategies as st

from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.sources import json as json_format
from megatron_opdv.data.sources import parquet, table, text
from megatron_opdv.errors import RowError, UserError
from tests.data.samples import encoded, noise, seeded

RECORDS = [
    {
        "images": "img/é.jpg",
        "problem": '<image>\nA "sign", [here]; {or}?',
        "bbox": [4, 2, 48, 26.5],
        "answer": "停",
    },
    {"images": "b.png", "problem": "Name\t<image> \u2028…\x85", "bbox": [1, 2, 30, 40], "answer": "007"},
]


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_table(records, delimiter=","):
    """Return the records as the text of a CSV file with a header."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


def as_parquet(records, **options):
    """Return the records as the bytes of a parquet file."""
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, **options)
    return buffer.getvalue()


WRITERS = {
    "jsonl": as_jsonl,
    "array": lambda records: json.dumps(records),
    "indented array": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "indented objects": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
    "csv": as_table,
    "semicolons": lambda records: as_table(records, ";"),
    "tsv": lambda records: as_table(records, "\t"),
}
SAVERS = {
    "plain": str.encode,
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "blank lines": lambda content: f"\n \n{content}\n\n\x1a".encode(),
    "no last newline": lambda content: content.rstrip("\n").encode(),
    "twice": lambda content: (content + "\n").encode("utf-8-sig") * 2,
}


@pytest.fixture
def rows_of(tmp_path):
    """A function that writes text or bytes to a file with no suffix, and opens its rows."""

    def rows_of(content):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return open_rows(tmp_path / "data")

    return rows_of


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("writer", WRITERS)
def test_files_as_people_save_them(writer, saver, rows_of, tmp_path):
    rows = rows_of(SAVERS[saver](WRITERS[writer](RECORDS)))
    expected = [((tmp_path / r["images"],), r["problem"], tuple(r["bbox"]), r["answer"]) for r in RECORDS]
    assert [(r.images, r.problem, r.bbox, r.answer) for r in rows] == expected * (1 + (saver == "twice"))


def test_a_spreadsheet_with_a_title_and_decimal_commas(rows_of, tmp_path):
    rows = rows_of(
        "sep=;\rQuestion;;\r;;\rID; Image Path ;QUESTION;X1;Y1;X2;Y2;Answer;;\r"
        "1;img\\a.png; Why? ;1,5;2;1\xa0480;40;;;\r;;;;;;;;;\r2;a.png;How?;1;2;1.480;40;x\r3;a.png;Who?\r"
    )
    assert (rows[0].images, rows[0].problem) == ((tmp_path / "img/a.png",), "<image>\nWhy?")
    assert (rows[0].bbox, rows[0].answer, rows.ignored_fields()) == ((1.5, 2, 1480, 40), None, ["ID"])
    with pytest.raises(RowError, match=r"line 7: `x2` is 1\.480, where the point may mark thousands"):
        rows[1]
    with pytest.raises(RowError, match=r"line 8: .* has 3 cell\(s\), but the header has 8"):
        rows[2]


def test_quotes_and_commas_out_of_place(rows_of):
    assert rows_of('problem\tanswer\n"Stop" means?\thalt\n')[0].problem == '"Stop" means?'
    rows = rows_of('problem,answer\n"Stop" means?,halt\nRed, or blue?,red\n"two\nlines",a\nlast,b')
    for index, cause in enumerate(["line 2: a quote is out of place", r"line 3: .* has 3 cell"]):
        with pytest.raises(RowError, match=cause):
            rows[index]
    assert [rows[index].where[-6:] for index in (2, 3)] == ["line 4", "line 6"]


def test_a_bad_line_leaves_the_others_readable(rows_of):
    rows = rows_of(
        b'// mine\n\n{"problem": "a"}\n{"problem": "b\n{"problem": "caf\xe9"}\n[1]\n{"problem": "z"}'
    )
    assert [(row.index, row.problem, row.where[-6:]) for row in (rows[1], rows[-1])] == [
        (1, "a", "line 3"),
        (5, "z", "line 7"),
    ]
    causes = {
        0: "line 1: not valid JSON.*// mine",
        2: "line 4: not valid",
        3: "line 5: .*not UTF-8",
        4: "object",
    }
    for index, cause in causes.items():
        with pytest.raises(RowError, match=cause):
            rows[index]


@pytest.mark.parametrize("writer", ["jsonl", "indented array", "csv"])
def test_a_byte_that_is_not_utf8_spoils_its_own_row_only(writer, rows_of):
    content = WRITERS[writer]([{"problem": text} for text in ("停", "caf?", "é")]).encode()
    rows = rows_of(content.replace(b"?", b"\xe9"))
    assert [rows[0].problem, rows[2].problem] == ["停", "é"]
    with pytest.raises(RowError, match=r"not UTF-8 \(byte 0xe9\); save the file as UTF-8"):
        rows[1]


def test_a_fingerprint_is_the_one_that_stored_runs_hold(rows_of):
    content = as_jsonl(RECORDS).encode("utf-8-sig")
    assert rows_of(content).fingerprint() == hashlib.sha256(b"%d%s" % (len(content), content)).hexdigest()


def test_rows_of_an_array_say_where_they_are(rows_of):
    assert rows_of(json.dumps(RECORDS))[1].where.endswith("line 1, item 2")
    assert rows_of(json.dumps(RECORDS, indent=1))[1].where.endswith("line 13")
    with pytest.raises(RowError, match="save that list alone"):
        rows_of(json.dumps({"data": RECORDS}))[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        ("\ufeff\n \n", "has no rows"),
        ("[]", "has no rows"),
        ("problem,images\n", "has no rows"),
        ("file,text\na,b\n", "line 1: .*header has a `problem` column.*file,text"),
        ("problem,Problem\na,b\n", "two `problem` columns"),
        ('problem\nok\n"open\nnext\n', "line 3: a quote is never closed"),
        ('[\n{"problem": "a"},\n{"problem" "b"}]', "line 3: not valid JSON"),
        ('[{"problem": "a"},\n', "cut short"),
        ("[" * 200_000, "nested more than 100"),
        ('{"problem": "a"}'.encode("utf-16"), "UTF-16.*save the file as UTF-8"),
        ("problem\na".encode("utf-16-be"), "UTF-16.*save the file as UTF-8"),
        ("problem\na".encode("utf-16-le"), "UTF-16.*save the file as UTF-8"),
        ("problem\na".encode("utf-32"), "UTF-32.*save the file as UTF-8"),
        (gzip.compress(b"{}"), "compressed"),
        (b"PK\x03\x04", "workbook"),
        (encoded(noise(4, 4)), "an image"),
        (as_parquet(RECORDS)[:-20], "damaged or cut short"),
        (as_parquet([{"text": "a"}]), "no `problem`.*text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_unusable_files_name_the_cause(content, cause, rows_of):
    with pytest.raises(UserError, match=f"data.*{cause}"):
        rows_of(content)


def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("gone", "does not exist"), ("pipe", "is a pipe")]:
        with pytest.raises(UserError, match=cause):
            open_rows(tmp_path / name)


@pytest.mark.parametrize("depth", [101, 200_000])
def test_nesting_limit(depth, rows_of):
    rows = rows_of(
        "".join(f'{{"problem": "a", "more": {"[" * (n - 1)}{"]" * (n - 1)}}}\n' for n in (100, depth))
    )
    assert rows[0].problem == "a"
    with pytest.raises(RowError, match="line 2: the row is nested more than 100"):
        rows[1]


@pytest.mark.parametrize("writer", [*WRITERS.values(), as_parquet])
def test_row_size_limit(writer, rows_of, monkeypatch):
    for module in (text, json_format, table, parquet):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    assert len(list(rows_of(writer([{"problem": "a\n" * 100}] * 20)))) == 20
    with pytest.raises(UserError, match=r"(line|row) \d: the row is over"):
        rows_of(writer([{"problem": "a\n" * 600}]))[0]


@pytest.mark.parametrize("embedded", [False, True])
def test_verl_parquet(embedded, rows_of, tmp_path):
    data = encoded(noise(6, 6))
    image = {"bytes": data, "path": "a.png"} if embedded else {"path": str(tmp_path / "a.png")}
    record = {
        "data_source": "mine",
        "prompt": [{"role": "user", "content": "<image>Why?"}],
        "images": [image],
        "bbox_images": [image],
        "reward_model": {"style": "none", "ground_truth": 4.0},
    }
    rows = rows_of(as_parquet([record] * 2))
    sources = (data if embedded else tmp_path / "a.png",)
    assert (rows[1].problem, rows[1].answer) == ("<image>Why?", "4")
    assert (rows[1].images, rows[1].teacher_images) == (sources, sources)
    assert rows[1].where.endswith("data, row 2") and rows.ignored_fields() == ["data_source"]


def in_small_groups(records):
    """Return a parquet file whose row groups are each read whole."""
    return as_parquet(records, row_group_size=100)


def in_large_groups(records):
    """Return a parquet file whose row groups are so large that they are copied in pieces."""
    return as_parquet(records, row_group_size=11_000)


@pytest.mark.parametrize("writer", [as_jsonl, json.dumps, as_table, in_small_groups, in_large_groups])
def test_threads_read_in_any_order(writer, rows_of):
    rows = rows_of(writer([{"problem": f"é{n}"} for n in range(23_000)]))
    order = [0, 10_999, 11_000, 22_999, *random.Random(0).choices(range(23_000), k=400)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: rows[n].problem, order)) == [f"é{n}" for n in order]


@pytest.mark.parametrize(("cache_bytes", "groups_kept"), [(2**30, 16), (35_000, 3), (1000, 1)])
def test_the_parquet_cache_keeps_to_its_limits(cache_bytes, groups_kept, rows_of, monkeypatch):
    monkeypatch.setattr(parquet, "_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(parquet.ParquetRecords, "_cache", cache := LRUCache(cache_bytes, parquet._cache_cost))
    for _ in range(2):  # files share the cache
        rows = rows_of(as_parquet([{"problem": "a" * 10_000}] * 20, row_group_size=1))
        assert len(list(rows)) == 20 and len(cache) == groups_kept


@pytest.mark.parametrize("writer", [as_jsonl, json.dumps, as_table])
def test_rows_are_not_held_in_memory(writer, tmp_path):
    (tmp_path / "data").write_text(writer([{"problem": "a" * 10_000}] * 3000))
    tracemalloc.start()
    rows = open_rows(tmp_path / "data")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rows) == 3000 and kept < 300_000 and peak < 6_000_000  # of a 30 MB file


@pytest.mark.parametrize("writer", [as_jsonl, as_parquet])
def test_a_changed_file_is_noticed(writer, rows_of):
    first = rows_of(writer(RECORDS))
    fingerprint = first.fingerprint()
    assert rows_of(writer(RECORDS)).fingerprint() == fingerprint
    assert rows_of(writer([RECORDS[0] | {"answer": "走走"}, RECORDS[1]])).fingerprint() != fingerprint
    with pytest.raises(UserError, match="was changed while in use"):
        first[0]


# Without "<", as marks and placeholders are no plain text.
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r<") | st.sampled_from('"\\,;\t\n[]{}'))


@seeded(200)
@given(st.lists(TEXTS, min_size=1, max_size=4), st.sampled_from(list(WRITERS)), st.integers(1, 40))
def test_any_text_comes_back_whatever_the_chunk_size(rows_of, monkeypatch, texts, writer, chunk):
    monkeypatch.setattr(json_format, "_CHUNK", chunk)
    records = [{"problem": f"a{text}z", "answer": 10**index} for index, text in enumerate(texts)]
    rows = rows_of(WRITERS[writer](records))
    assert [(row.problem, row.answer) for row in rows] == [(r["problem"], str(r["answer"])) for r in records]


FILES = [b"", as_parquet(RECORDS), *(writer(RECORDS).encode() for writer in WRITERS.values())]
JUNK = st.binary(max_size=4) | st.sampled_from(
    [b'"', b"\n", b"\r", b"\0", b"[", b"]", b"{", b"\xff\xfe", b"\\"]
)


@seeded(600)
@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 4), JUNK), max_size=4))
def test_any_bytes_give_rows_or_an_error_that_names_the_file(rows_of, tmp_path, content, edits):
    for position, removed, junk in edits:
        position %= len(content) + 1
        content = content[:position] + junk + content[position + removed :]
    try:
        rows = rows_of(content)
    except UserError as error:
        assert str(tmp_path / "data") in str(error)
        return
    for index in range(len(rows)):
        try:
            assert rows[index].index == index
        except UserError as error:
            assert str(error).startswith(str(tmp_path / "data"))
