import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.clients import ClientError
from stoker.clients.batch.first_release import FirstReleaseTextFile
from stoker.clients.batch.options import BatchOptions
from stoker.clients.inputs import json_rows
from stoker.clients.inputs.headers import best_header, top_lines
from stoker.clients.inputs.rows import MAX_ROW_CHARS
from stoker.clients.inputs.tables import read_table
from stoker.clients.options import Options

PROMPTS = ['Say "café", twice', "Größe; 2?"]
USER = [{"role": "user", "content": "Hi"}]


def read(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with BatchOptions.read(options).open(Path(name)) as source:
        return list(source.rows())


def outline(rows):
    """Prompts, with the line number in place of a bad row."""
    return [row.line if row.problem else row.content for row in rows]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("cp1252", "\r")],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '\nSay "café", twice  \n\nGröße; 2?'),
        ("a.CSV", 'Topic, Prompt \nx,"Say ""café"", twice"\n,\ny,Größe; 2?\n'),
        ("a.csv", 'sep=;\nMy prompts\n\nprompt;x;\n"Say ""café"", twice" ;1;\n"Größe; 2?";2;\n'),
        ("a.csv", 'prompt\nSay "café", twice\nGröße; 2?\n'),
        ("a.csv", '```csv\nPrompts\nx,prompt\n1,"Say ""café"", twice"\nx,prompt\n2,Größe; 2?\n```\n'),
        ("a.tsv", 'prompt\tx\nSay "café", twice\t1\nGröße; 2?\t2\n'),
        ("excel.txt", 'x\tprompt\n1\t"Say ""café"", twice"\n2\tGröße; 2?\n'),
        ("a.jsonl", '# mine\n{"Prompt": "Say \\"café\\", twice",},\n\n"Größe; 2?"'),
        ("lines.txt", '{"prompt": "Say \\"café\\", twice"}\n{"prompt": "Größe; 2?"}\n'),
        ("a.json", '["Say \\"café\\", twice", {"prompt": "Größe; 2?", "seed": NaN}]'),
        ("a.jsonl", '```json\n[\n // mine\n "Say \\"café\\", twice",\n "Größe; 2?",\n]\n```\n'),
        ("jq.json", '{\n "prompt": "Say \\"café\\", twice"\n}\n{\n "input": {"prompt": "Größe; 2?"}\n}\n'),
    ],
)
def test_files_are_read_as_people_save_them(name, text, encoding, newline):
    rows = read(name, text.replace("\n", newline).encode(encoding))
    assert [(row.id, row.body({}, chat=False)) for row in rows] == [
        (number, {"prompt": prompt}) for number, prompt in enumerate(PROMPTS, 1)
    ]


@pytest.mark.parametrize(
    "first", ["prompt engineering, in short", "[Draft] a poem", "{name} is here", '"Hi"']
)
def test_text_that_resembles_another_form_stays_text(first):
    assert outline(read("a.txt", f"{first}\nnext\n")) == [first, "next"]


@pytest.mark.parametrize(
    ("value", "id", "body"),
    [
        ({"id": 0, "prompt": " x ", "top_k": 3, "stream": True}, 0, {"prompt": " x ", "top_k": 3}),
        ({"id": "j", "input": {"prompt": "x", "sampling_params": {"n": 2}}}, "j", {"prompt": "x", "n": 2}),
        (
            {"prompt": "x", "seed": "7", "n": 2.0, "stop": "."},
            1,
            {"prompt": "x", "seed": 7, "n": 2, "stop": ["."]},
        ),
        ({"id": 2**70, "prompt": USER}, str(2**70), {"messages": USER}),
        ({"messages": [{"role": "User ", "content": "Hi"}]}, 1, {"messages": USER}),
        ({"prompt": "Hi", "apply_chat_template": True}, 1, {"messages": USER}),
        (USER, 1, {"messages": USER}),
        ({"openai_route": "/v1/completions", "openai_input": {"prompt": "x"}}, 1, {"prompt": "x"}),
        ({"input": {"openai_input": {"messages": USER}}}, 1, {"messages": USER}),
        (
            {"custom_id": "c", "url": "/v1/chat/completions", "body": {"messages": USER}},
            "c",
            {"messages": USER},
        ),
    ],
)
def test_each_job_shape_becomes_a_request(value, id, body):
    row, _ = read("a.jsonl", json.dumps(value) + '\n"next"')
    assert (row.problem, row.id, row.body({}, chat=False)) == (None, id, body)


def test_a_row_wins_over_the_options():
    own, plain, raw = read(
        "a.jsonl",
        '{"prompt": "a", "system": "Mine", "max_completion_tokens": 3}\n"b"\n'
        '{"url": "/v1/completions", "body": {"prompt": "c"}}',
    )
    own, plain, raw = (row.body({"max_tokens": 9}, True, "Shared") for row in (own, plain, raw))
    assert (own["messages"][0]["content"], "max_tokens" in own) == ("Mine", False)
    assert (plain["messages"][0]["content"], plain["max_tokens"]) == ("Shared", 9)
    assert raw == {"prompt": "c", "max_tokens": 9}


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ('{"prompt": "open', "not valid JSON"),
        ('{"text": "x"}', "no `prompt`"),
        ('{"prompt": {"a": 1}}', "neither text"),
        ('{"prompt": " "}', "empty"),
        ('{"prompt": "x", "temperature": "n/a"}', "not a number"),
        ('{"prompt": "x", "n": 0}', "`n`"),
        ('{"url": "/v1/rerank", "body": {"query": "x"}}', "/v1/rerank"),
        ('{"prompt": "\\ud800"}', "not text"),
        pytest.param("[" * 100_000, "too deep", id="deep"),
        pytest.param('{"prompt": "x", "a": ' + "[" * 300 + "]" * 300 + "}", "deep", id="nested"),
        pytest.param("x" * (MAX_ROW_CHARS + 5), "longer than", id="long"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_is_read(bad, reason):
    rows = read("a.jsonl", f'"one"\n\n{bad}\n"two"\n')
    assert outline(rows) == ["one", 3, "two"]
    assert reason in rows[1].problem


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"prompt": "open\n{"prompt": "b"}\n', [1, "b"]),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "open},\n{"prompt": "b"},\n5\n]', ["a", 3, "b", 5]),
        ("a.json", '[\n"a",\n{"prompt": "cut', ["a", 3]),
        ("a.json", '[\n"a",\n', ["a", 3]),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,"a" b\n3,b\n4,"c"\n', ["two\nlines", 4, "b", "c"]),
        ("a.csv", "id,prompt\n1,a, unquoted\n2,\n3\n4,b\n", [2, 3, 4, "b"]),
        ("a.tsv", 'id\tprompt\n1\t"Hi" she said\n', ['"Hi" she said']),
        ("a.txt", "é é\n".encode() + b"\xff\n" + b"b\n", ["é é", 2, "b"]),
    ],
)
def test_damage_stays_within_its_row(name, content, expected):
    assert outline(read(name, content)) == expected


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Proszę streścić ten artykuł o żółwiach."),
        ("cp1251", "Переведи этот текст на английский язык."),
        ("cp1252", "Résume ce texte sur l’été à Orléans."),
        ("cp1253", "Μετάφρασε αυτό το κείμενο στα αγγλικά."),
        ("cp932", "この文章を英語に翻訳してください。"),
        ("gb18030", "请把这篇文章翻译成英文，并且写一个摘要。"),
        ("cp949", "이 글을 영어로 번역해 주세요."),
    ],
)
def test_a_code_page_is_detected_and_announced(encoding, text, caplog):
    assert outline(read("a.csv", f"id,prompt\r\n1,{text}\r\n".encode(encoding))) == [text]
    assert "a.csv is not UTF-8, and is read as" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "last"),
    [
        ("utf-8", "Größe"),
        ("utf-16-le", "Größe"),
        ("cp1251", "Переведи этот текст на английский язык."),
        ("cp1252", "Résume ce texte sur l’été à Orléans."),
    ],
)
def test_the_first_text_outside_ascii_may_come_late(encoding, last):
    prompts = ["The room was quiet and the staff were kind." * 10_000, last, last, last]
    assert outline(read("a.txt", "\n".join(prompts).encode(encoding))) == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "cp932"])
@pytest.mark.parametrize("start", ["", "a"])
def test_the_sample_may_end_inside_a_character(encoding, start):
    text = start + "この文章を英語に翻訳してください。" * 10_000
    assert outline(read("a.txt", text.encode(encoding))) == [text]


def test_another_column_or_encoding_can_be_named():
    [row] = read(
        "a.csv", "ID,My Question\nq1,Привет\n".encode("cp1251"), column="my question", encoding="cp1251"
    )
    assert (row.id, row.content) == ("q1", "Привет")
    [row] = read("a.jsonl", '{"id": 7, "input": "Why?", "label": "x"}', column="input")
    assert (row.id, row.body({}, chat=False)) == (7, {"prompt": "Why?"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer\na,b\n", "no `prompt` column.*--column.*question, answer"),
        ("a.csv", "prompt,Prompt\na,b\n", "two `prompt` columns"),
        ("a.xlsx", b"PK\x03\x04...", "save it as CSV"),
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "does not look like text"),
        ("a.txt", rb"{\rtf1 Hi}", "rich text"),
        ("a.txt", "Hi there".encode("utf-16")[:-1], "damaged"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, content, cause):
    with pytest.raises(ClientError, match=cause):
        read(name, content)


JSON = st.recursive(
    st.text() | st.integers(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=5
)


@given(st.lists(JSON, max_size=4), st.sampled_from([None, 0, 2]), st.integers(1, 9))
def test_an_array_read_in_small_blocks_equals_the_array(values, indent, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK_CHARS", block)
        text = io.StringIO(json.dumps(values, indent=indent, ensure_ascii=False))
        assert [value for _, value in json_rows._elements(text)] == values


@given(st.lists(st.text('a",;\t\n é').map(lambda s: f"<{s}>"), max_size=4), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(prompts, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [["prompt", "x"], *zip(prompts, prompts, strict=True)]
    )
    header = best_header(top_lines(io.StringIO(text.getvalue())), ["prompt"])
    assert [value["prompt"] for _, value in read_table(io.StringIO(text.getvalue()), header, str)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "column", "released"),
    [
        ("a.csv", "Review\nid,review\n1,good\n", "review", ["id,review", "1,good"]),
        ("a.csv", "Prompts\nid,prompts\n1,good\n", None, ["id,prompts", "1,good"]),
        ("a.csv", "prompts,id\nid,prompt\n1,good\n", None, ["good"]),
        ("a.txt", "Prompts\nprompt\ngood\n", None, ["Prompts", "prompt", "good"]),
        ("a.tsv", 'prompt\n"a\nb",c\n', None, [2]),
    ],
)
def test_first_release_results_find_the_rows_that_they_counted(name, text, column, released):
    """They know a row only by its number, so another header would hand answers to the wrong rows."""
    Path(name).write_text(text)
    with Options(column=column).open(Path(name), FirstReleaseTextFile) as source:
        assert outline(source.rows()) == released
