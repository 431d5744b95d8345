"""`stoker batch` from a table to a table: forms of input, templates, schemas and forms of output."""

import csv
import datetime
import gzip
import json
import os
import sys
from pathlib import Path

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from aiohttp import web

from stoker.clients import BatchSummary, ClientError, aanswer_rows, arun_batch
from stoker.clients.inputs.template import Template
from tests.stoker.clients.servers import prompt_of, refusal, results, run_stoker, saying
from tests.stoker.clients.test_inputs import outline, read

COLUMNS = ["SKU", "Title", "Body text", "Stars"]
ROWS = [["007", "Größe {body}", 'Say "hi",\nthen go', 5], ["008", "=1+1", None, 2.5]]
TEMPLATE = "Rate {title}: {body_text} ({Stars})"
PROMPTS = ['Rate Größe {body}: Say "hi",\nthen go (5)', "Rate =1+1:  (2.5)"]
MOOD = {
    "type": "object",
    "properties": {"mood": {"enum": ["good", "bad"]}, "price": {"type": "number", "multipleOf": 0.01}},
    "required": ["mood"],
}


def save(name, rows=ROWS, columns=COLUMNS):
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    plain = Path(name.removesuffix(".gz"))
    if plain.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Read me"])
        sheet = book.create_sheet("Data")
        for row in (["Reviews of May"], [], columns, rows[0], [], *rows[1:]):
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        book.save(plain)
    elif plain.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), plain)
    elif plain.suffix == ".jsonl":
        plain.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    else:
        with plain.open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if plain.suffix == ".tsv" else ";").writerows([columns, *rows])
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(plain.read_bytes()))
    return name


def table(name):
    if name.endswith(".xlsx"):
        return [list(row) for row in openpyxl.load_workbook(name).active.values]
    if name.endswith(".parquet"):
        content = pyarrow.parquet.read_table(name)
        return [content.column_names, *(list(row.values()) for row in content.to_pylist())]
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if name.endswith(".tsv") else ","))


@pytest.mark.parametrize(
    "name", ["a.csv", "a.tsv", "a.xlsx", "a.parquet", "a.jsonl", "a.csv.gz", "a.jsonl.gz"]
)
async def test_each_form_of_input_fills_the_template_alike(server, name):
    await arun_batch(save(name), server.url, "out.jsonl", template=TEMPLATE, id_column="sku", concurrency=1)
    assert server.prompts == PROMPTS and [result["id"] for result in results()] == ["007", "008"]
    assert server.bodies[0].keys() == {"model", "prompt", "max_tokens"}


@pytest.mark.parametrize("output", ["out.csv", "out.TSV", "out.xlsx", "out.parquet"])
async def test_a_table_has_the_inputs_columns_then_the_answer_and_nothing_that_would_run(server, output):
    answers = {PROMPTS[0]: lambda: saying('=HYPERLINK("x")\x0b'), PROMPTS[1]: lambda: refusal(400, "@no")}
    server.script = lambda body, _: answers[prompt_of(body)]()
    summary = await arun_batch(save("a.xlsx"), server.url, output, template=TEMPLATE)
    assert summary == BatchSummary(rows=2, failed=1)
    os.rename(output, output.lower())
    header, good, bad = table(output.lower())
    assert header == [*COLUMNS, "answer", "finish_reason", "error"]
    if output.lower().endswith("sv"):
        assert good == ["007", *ROWS[0][1:3], "5", '\'=HYPERLINK("x")\x0b', "stop", ""]
        assert bad == ["008", "'=1+1", "", "2.5", "", "", "'@no"]
    else:
        assert (
            good[:4] == ROWS[0]
            and good[4].startswith('=HYPERLINK("x")')
            and bad == [*ROWS[1], None, None, "@no"]
        )
    if output.endswith("xlsx"):
        assert "f" not in {cell.data_type for row in openpyxl.load_workbook(output).active for cell in row}


async def test_parquet_keeps_its_types_and_names_that_clash_get_a_number(server):
    columns = {
        "prompt": ["a"],
        "answer": pyarrow.array([1], pyarrow.int8()),
        "on": [datetime.date(2026, 1, 2)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    await arun_batch("a.parquet", server.url, "out.parquet")
    assert table("out.parquet") == [
        ["prompt", "answer", "on", "answer_2", "finish_reason", "error"],
        ["a", 1, datetime.date(2026, 1, 2), "re: a", "stop", None],
    ]
    assert pyarrow.parquet.read_schema("out.parquet").field("answer").type == pyarrow.int8()


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{a.b} { a.c[1] } {a.c}", "x 2 [1, 2]"),
        ('{{"k": {a.b}}} {{a}}', '{"k": x} {a}'),
        ('As {"k": {"j": 1}}: {d}', 'As {"k": {"j": 1}}: {a.b}'),
    ],
)
def test_templates(template, text):
    assert Template(template).fill({"a": {"b": "x", "c": [1, 2]}, "d": "{a.b}"}) == text


async def test_a_schema_is_sent_and_checked_and_its_fields_become_columns(server):
    said = {
        "fine": lambda: saying('```json\n{"mood": "good", "price": 19.99}\n```'),
        "wrong": lambda: saying('{"mood": "meh"}'),
        "prose": lambda: saying("Good."),
        "cut": lambda: saying('{"mood": "go', "length"),
        "refused": lambda: saying(None, refusal="I cannot."),
        "filtered": lambda: saying("", "content_filter"),
    }
    server.script = lambda body, _: said[prompt_of(body)]()
    Path("in.txt").write_text("\n".join(said))
    Path("mood.json").write_text(f"// mine\r\n{json.dumps(MOOD)[:-1]},}}", encoding="utf-16")
    summary = await arun_batch("in.txt", server.url, "out.csv", schema="mood.json")
    assert (summary.failed, summary.completion_tokens) == (5, 12)
    assert server.bodies[0]["response_format"]["json_schema"]["schema"] == MOOD
    header, fine, *failed = table("out.csv")
    assert header == ["prompt", "mood", "price", "answer", "finish_reason", "error"]
    assert fine[:3] == ["fine", "good", "19.99"]
    causes = ("`enum` at $.mood", "is not JSON", "--max-tokens", "I cannot", "content filter")
    assert all(cause in row[-1] and row[1] == "" for cause, row in zip(causes, failed, strict=True))

    server.script, server.bodies = lambda *_: saying('{"mood": "bad"}'), []
    assert await arun_batch("in.txt", server.url, "out.csv", schema=MOOD) == BatchSummary(rows=6, resumed=1)
    assert [row[1] for row in table("out.csv")[1:]] == ["good", *["bad"] * 5]


async def test_json_that_the_limit_cut_is_a_failure_without_a_schema_too(server):
    server.script = lambda *_: saying('{"a', "length")
    rows = [{"prompt": "a", "response_format": {"type": "json_object"}}, {"prompt": "b"}]
    assert [bool(row["error"]) for row in await aanswer_rows(rows, server.url)] == [True, False]


async def test_choices_give_the_label_itself(server):
    server.script = lambda body, _: saying(prompt_of(body).splitlines()[-1])
    rows = await aanswer_rows(
        ['{"label": "so so"}', "good", '{"label": "ugly"}'], server.url, choices="good, so so"
    )
    assert [row["answer"] for row in rows] == ["so so", "good", None] and "--choices" in rows[2]["error"]


async def test_a_frame_comes_back_with_its_index_and_a_generator_as_dicts(server):
    frame = pandas.DataFrame({"text": ["a", None, "c"], "n": [1, 2, 3]}, index=[7, 5, 5])
    labelled = await aanswer_rows(frame, server.url, column="text")
    assert labelled[["text", "n"]].equals(frame) and list(labelled["answer"].fillna("")) == [
        "re: a",
        "",
        "re: c",
    ]
    rows = await aanswer_rows(
        ({"q": {"text": text}} for text in "ab"), server.url, "kept.csv", template="{q.text}?"
    )
    assert rows[1] == {"q": {"text": "b"}, "answer": "re: b?", "finish_reason": "stop", "error": None}
    assert len(table("kept.csv")) == 3


@pytest.mark.parametrize("way", ["server", "queue"])
async def test_embeddings_go_in_arrays_and_a_bad_text_fails_alone(way, server, queue):
    target = server if way == "server" else queue
    server.script = lambda body, _: refusal(400, "long") if "bad" in body["input"] else None
    queue.script = lambda body: {"status": "FAILED", "error": "long"} if "bad" in body["input"] else None
    texts = ["a", "bb", "ccc", "dddd", "bad", "f"]
    Path("in.csv").write_text("\n".join(["Text", *texts]))
    summary = await arun_batch("in.csv", target.url, "out.parquet", embed=True, batch_size=4, concurrency=1)
    assert target.prompts == [texts[:4], texts[4:], "bad", "f"] and summary.prompt_tokens == 5
    assert table("out.parquet")[:3] == [
        ["Text", "embedding", "error"],
        ["a", [1, 0.5], None],
        ["bb", [2, 0.5], None],
    ]
    assert table("out.parquet")[5] == ["bad", None, "long"]


async def test_openai_batch_lines_in_and_out(server):
    server.script = lambda body, _: refusal(400, "no") if prompt_of(body) == "c" else None
    asked = [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/completions", {"prompt": "b"}),
        ("/v1/completions", {"prompt": "c"}),
    ]
    rows = [
        {"custom_id": f"r{at}", "method": "POST", "url": url, "body": body}
        for at, (url, body) in enumerate(asked)
    ]
    await arun_batch(rows, server.url, "out.jsonl", openai_batch=True)
    vector, text, failed = results()
    assert vector["response"]["body"]["data"] == [{"object": "embedding", "index": 0, "embedding": [1, 0.5]}]
    assert (text["custom_id"], text["response"]["status_code"], text["error"]) == ("r1", 200, None)
    assert (failed["response"], failed["error"]["message"]) == (None, "no")
    assert (await arun_batch(rows, server.url, "out.jsonl", openai_batch=True)).resumed == 2


async def test_the_command_reads_stdin_writes_stdout_and_takes_a_newline_for_a_stop(server):
    Path("t.txt").write_bytes("\ufeffÉ {q}\r\n!\r\n".encode())
    flags = ("--url", server.url, "--template", "@t.txt", "--stop", "\\n", "--price-per-million", "1000,2000")
    code, out, err = await run_stoker("batch", "-", *flags, "-o", "-", stdin=b"q\na\n\nb\n")
    assert code == 0 and [(one["text"], one["line"]) for one in map(json.loads, out.splitlines())] == [
        ("re: É a\n!", 2),
        ("re: É b\n!", 4),
    ]
    assert server.bodies[0]["stop"] == ["\n"] and "cost 0.014000" in err and os.listdir() == ["t.txt"]


async def test_a_dry_run_shows_the_first_requests_and_sends_nothing(server):
    flags = ("--url", server.url, "--template", TEMPLATE, "--choices", "a,b", "--limit", "1", "--dry-run")
    code, out, err = await run_stoker("batch", save("a.csv"), *flags, "-o", "out.csv")
    assert (
        code == 0 and prompt_of(json.loads(out)) == f"Answer with one of these labels: a, b.\n\n{PROMPTS[0]}"
    )
    assert "Estimate: about 40 tokens in, about 2 out.\nIt takes 4 bytes of text for a token" in err
    assert "1 rows would be" in err and (server.bodies, server.other_calls, os.listdir()) == (
        [],
        [],
        ["a.csv"],
    )


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.csv", {"template": "{title} {text}"}, "no `text` column.*It has: SKU, Title"),
        ("a.parquet", {}, "no `prompt` column"),
        ("a.xlsx", {}, r"No sheet of a.xlsx \(Sheet, Data\)"),
        ("a.jsonl", {"template": TEMPLATE, "id_column": "key"}, "No row .* `key`"),
        ("a.csv", {"template": "{{title}}"}, "names no column"),
        ("a.csv", {"template": "@none.txt"}, "Cannot read none.txt"),
        ("a.csv", {"template": TEMPLATE, "schema": {"mood": "string"}}, "--schema .* must be a JSON Schema"),
        ("a.csv", {"template": TEMPLATE, "schema": {"type": "text"}}, "not a valid JSON Schema"),
        ("a.csv", {"template": TEMPLATE, "schema": MOOD, "choices": "a,b"}, "--schema or --choices"),
        ("a.csv", {"template": TEMPLATE, "choices": "a"}, "two labels"),
        ("a.csv", {"template": TEMPLATE, "embed": True, "chat": True}, "--embed"),
        ("a.csv", {"template": TEMPLATE, "openai_batch": True}, "JSON Lines"),
    ],
)
async def test_mistakes_are_refused_before_any_request(server, name, options, cause):
    with pytest.raises(ClientError, match=cause):
        await arun_batch(save(name), server.url, "out.csv", **options)
    assert (server.bodies, os.listdir()) == ([], [name])


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz"])
def test_a_file_that_is_cut_short_says_so(name):
    with pytest.raises(ClientError, match=r"that can be read|cut short"):
        read(name, Path(save(name)).read_bytes()[:-9], column="title")


async def test_a_missing_library_is_named_with_its_extra(server, monkeypatch):
    save("a.xlsx"), save("a.csv")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    for name, output in (("a.xlsx", "out.csv"), ("a.csv", "out.xlsx")):
        with pytest.raises(ClientError, match="openpyxl: install Stoker's `tables` extra"):
            await arun_batch(name, server.url, output, column="title")
    assert not server.bodies


def test_a_sharegpt_conversation_stops_before_its_reference_answer():
    turns = [("system", "Be brief."), ("human", "a"), ("gpt", "b"), ("Human", "c"), ("gpt", "the reference")]
    record = {
        "id": "x",
        "source": "web",
        "conversations": [{"from": who, "value": text} for who, text in turns],
    }
    row, empty = read("a.json", json.dumps([record, {"conversations": [{"from": "human"}]}]))
    assert "no `value`" in empty.problem
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, (_, text) in zip(roles, turns, strict=False)]
    assert (row.id, row.body({}, chat=False)) == ("x", {"messages": messages})


@pytest.mark.parametrize(
    ("name", "content", "prompts", "notice"),
    [
        ("a.txt", "prompt\nb\n", ["prompt", "b"], "taken for a prompt"),
        ("a.txt", "id, prompt\nb, c\n", ["id, prompt", "b, c"], "taken for a prompt"),
        ("a.txt", "id\tprompt\n1\tb\n", ["b"], "read as a table"),
        ("prompts", "prompt\nb\n", ["b"], "read as a table"),
        ("a.csv", "x,y\n1,2\nid,prompt\n3,b\n", ["b"], "line 3 is taken for the header"),
        ("a.csv", "id,prompt\n1,a\nID,Prompt\n", ["a"], "line 3 repeats the header"),
        ("a.tsv", 'id\tprompt\n1\t"a\n2\tb\n3\tc"\n', ["a\n2\tb\n3\tc"], "lines 2 to 4 are read as one row"),
        ("a.csv", 'sep=,\nid,prompt\n1,"a\nb"\n', ["a\nb"], ""),
    ],
)
def test_a_guess_is_announced(caplog, name, content, prompts, notice):
    assert outline(read(name, content)) == prompts
    assert notice in caplog.text and len(caplog.records) == bool(notice)


async def test_likely_mistakes_get_a_warning_each(server, caplog):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the reference"}]
    rows = [{"id": 1, "messages": turns}, {"id": 1, "prompt": "b", "system": "Linux"}] * 2
    server.script = lambda *_: web.json_response(
        {"model": "theirs", "choices": [{"text": "a", "finish_reason": "stop"}]}
    )
    await aanswer_rows(rows, server.url, system="Be brief.", model="mine")
    for words in (
        "line 1, and perhaps later ones, ends with an assistant's",
        "id of an earlier",
        "wins over --system",
        "'theirs'",
    ):
        assert caplog.text.count(words) == 1, words
    await aanswer_rows(rows[1:2], server.url, system="Be brief.", system_column="none")
    assert server.bodies[-1]["messages"][0]["content"] == "Be brief." and "system" not in server.bodies[-1]


@pytest.mark.parametrize(
    ("name", "content", "options", "bodies"),
    [
        ("a.csv", 'prompt,"How was\nyour stay?",city\nhi,good,Rome\n', {}, [{"prompt": "hi"}]),
        ("a.csv", "Review\nreview,stars\nnice,5\n", {"template": "{review}"}, [{"prompt": "nice"}]),
        ("a.csv", "id,text\n1,prompt\n2,hi\n", {"embed": True}, [{"input": ["prompt", "hi"]}]),
        ("a.csv", "system\nhi\n", {"column": "system"}, [{"prompt": "hi"}]),
        ("a.csv", "prompt,notes\nhi,\udce9 é é\n", {}, [{"prompt": "hi"}]),
        ("a.jsonl", '{"key": 1, "prompt": "hi"}', {"id_column": "key"}, [{"prompt": "hi"}]),
        ("a.jsonl", '{"keys": [1], "prompt": "hi"}', {"id_column": "keys[0]"}, [{"prompt": "hi"}]),
    ],
)
async def test_only_what_is_meant_is_sent(server, name, content, options, bodies):
    Path(name).write_bytes(content.encode(errors="surrogateescape"))
    assert not (await arun_batch(name, server.url, "out.xlsx", **options)).failed
    assert [
        {key: body[key] for key in body.keys() - {"model", "max_tokens"}} for body in server.bodies
    ] == bodies


async def test_records_from_pandas_may_have_gaps_and_values_that_are_not_json(server):
    assert (await aanswer_rows([{"a": "x", "b": float("nan")}], server.url, template="{a}:{b}"))[0][
        "answer"
    ] == "re: x:"
    (row,) = await aanswer_rows([{"prompt": "a", "on": datetime.date(2026, 1, 2)}], server.url)
    assert "is not JSON" in row["error"]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "a.jsonl"])
@pytest.mark.parametrize("blank", [None, ""])
async def test_a_blank_cell_is_an_empty_text_unless_the_whole_prompt_is_empty(server, name, blank, caplog):
    save(name, [["1", "Nice"], ["2", blank]], ["sku", "body"])
    rows = await aanswer_rows(name, server.url, template="Rate: {body}")
    assert [row["answer"] for row in rows] == ["re: Rate: Nice", "re: Rate: "]
    assert "is blank in all that --template takes" in caplog.text
    rows = await aanswer_rows(name, server.url, template="{body} {body}")
    assert [row["answer"] for row in rows] == ["re: Nice Nice", None] and "is empty" in rows[1]["error"]


@pytest.mark.parametrize("blank", [None, "", {}, {"tags": None}, {"tags": []}])
def test_a_nested_key_under_a_blank_is_blank(blank):
    assert Template("Tag: {meta.tags[0]}").fill({"meta": blank}) == "Tag: "
