"""Files that could be read in a wrong way are read rightly, or refused before any request."""

import json
from pathlib import Path

import pytest

from stoker.clients import ClientError, arun_batch
from stoker.clients.inputs import records
from stoker.clients.inputs.rows import MAX_ROW_CHARS
from tests.stoker.clients.servers import prompt_of, saying
from tests.stoker.clients.test_inputs import USER, outline, read


@pytest.mark.parametrize(
    ("content", "options", "columns"),
    [
        ("note,speed\nfine,slow\ngreat,prompt\npoor,slow\n", {}, "note, speed"),
        ("note,speed\n\ngreat,Prompt\n\npoor,slow\n", {}, "note, speed"),
        ("note,speed\nfine,slow\n\ngreat,prompt\npoor,slow\n", {}, "note, speed"),
        ("May\n\nnote;speed\nprompt;\npoor;slow\n", {}, "note, speed"),
        (",note,speed\n0,great,prompt\n1,poor,slow\n", {}, "note, speed"),
        ("note,speed\ngreat,fast|prompt\npoor,slow\n", {}, "note, speed"),
        ('note,speed\nfine,"very\nprompt\nindeed"\n', {}, "note, speed"),
        ("note,speed\nfine,slow\npoor,fast\n", {"column": "slow"}, "note, speed"),
        ("note,kind\nfine,text\npoor,image\n", {"embed": True}, "note, kind"),
        ("speed\nslow\nprompt\nfast\n", {}, "speed"),
        ("note\nkind, prompt\nslow\nfast\n", {}, "note"),
        ("May\n\nnote,speed\nfine,slow\n", {}, "note, speed"),
    ],
)
def test_a_row_is_not_taken_for_the_header_and_the_columns_are_listed(content, options, columns):
    with pytest.raises(ClientError, match=rf"\(see --column\)\. It has: {columns}\."):
        read("a.csv", content, **options)


@pytest.mark.parametrize(
    "top",
    [
        "May,\nnote,prompt\nx,",
        "Exported,May 4\nnote,stars,prompt\nx,5,",
        "Reviews, as of May, 2026\n\nnote,prompt\nx,",
        "# Source: web, mail\nnote,prompt\nx,",
        "Exported,May 4\nid,prompt\n1,",
        "My prompts, in May\n\nprompt\n",
    ],
)
def test_a_title_above_the_header_is_passed_over(top):
    assert outline(read("a.csv", f"{top}Hi\n")) == ["Hi"]


@pytest.mark.parametrize(
    "line", ['a, ""b""' * 1000 + "\n", "x" * MAX_ROW_CHARS + '\n1,""y""\n'], ids=["many", "long"]
)
def test_a_quoted_cell_past_the_limit_is_one_bad_row(line):
    cell = line * (MAX_ROW_CHARS // len(line) + 1)
    first, long, last = read("a.csv", f'id,prompt\n1,a\n2,"{cell}end"\n3,b\n')
    assert outline([first, long, last]) == ["a", 3, "b"]
    assert "longer than" in long.problem
    assert last.line == 4 + cell.count("\n")


@pytest.mark.parametrize("size", range(3, 9))
def test_a_line_that_is_read_in_pieces_is_cut_alike(size, monkeypatch):
    monkeypatch.setattr(records, "_PIECE_CHARS", size)
    assert outline(read("a.csv", 'id,prompt\n1,"a ""b""\n"",c"\n2,"d"\n')) == ['a "b"\n",c', "d"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt\na\n"Dear Ann,\nthank you.\nBye\n'),
        ("a.csv", 'id,prompt\n1,a\n2,"Dear Ann,\nwell, thanks\n3,"b"\n'),
        ("a.csv", 'prompt\na\n"She said "hi"\nand left"\n'),
        ("a.tsv", 'id\tprompt\n1\ta\n2\t"open\n3\tb\n'),
        ("a.jsonl", '"a"\n\n{"prompt": "She said\nthis:\n"hi"\nand left"}\n'),
        ("a.json", '[\n"a",\n"one\ntwo", "b", "c"\n]'),
        ("a.json", '[\n"a",\n{"prompt": "one\n} "two"\n"}]'),
    ],
)
async def test_an_unclosed_quote_that_hides_where_a_row_ends_is_refused(server, name, content):
    Path(name).write_text(content)
    with pytest.raises(ClientError, match=rf"{name}, line 3, .* not closed"):
        await arun_batch(name, server.url, "out.jsonl")
    assert not server.bodies


def test_a_line_break_inside_a_json_string_is_not_read_as_a_space():
    assert outline(read("a.json", '[{\n"prompt": "one\ntwo"\n},\n{"prompt": "b"}]')) == [1, "b"]


def test_a_long_first_line_of_messages_is_one_row():
    messages = [{"role": "user", "content": "a" * 70_000}]
    assert outline(read("a.jsonl", f"{json.dumps(messages)}\n{json.dumps(USER)}\n")) == [messages, USER]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.csv",
            'id,prompt\n1," def f():\n    "\n2,    return x\n3, b \n',
            [" def f():\n    ", "    return x", "b"],
        ),
        ("a.csv", "id  |   prompt\n1   |   a  \n", ["a"]),
        ("a.txt", "    return x\n b \n", ["    return x", "b"]),
    ],
)
def test_indentation_and_quoted_spaces_are_kept(name, content, prompts):
    assert outline(read(name, content)) == prompts


@pytest.mark.parametrize("table", ["first.csv", "first.tsv", "first.xlsx", "first.parquet"])
async def test_a_table_that_batch_wrote_gives_the_same_texts_back(server, table):
    texts = ["- one\n- two", "=1+1", "'=quoted", "'-5", "-5", "  indented", '"Hi", she said', "@ann"]
    server.script = lambda body, _: saying(prompt_of(body))
    await arun_batch(texts, server.url, table)
    content = Path(table).read_bytes()
    assert outline(read(table, content)) == outline(read(table, content, column="answer")) == texts


def test_an_apostrophe_in_anyone_elses_table_stays():
    assert outline(read("a.csv", "prompt,error\n'=1+1,\n")) == ["'=1+1"]


async def test_conversations_come_back_from_a_table_as_messages(server):
    await arun_batch([{"prompt": "a"}, {"messages": USER}], server.url, "first.csv")
    assert outline(read("b.csv", Path("first.csv").read_bytes())) == ["a", USER]


async def test_results_as_input_need_the_key_named(server):
    await arun_batch(["a"], server.url, "first.jsonl")
    content = Path("first.jsonl").read_bytes()
    assert "--column" in read("b.jsonl", content)[0].problem
    assert read("b.jsonl", content, column="text")[0].body({}, chat=False) == {"prompt": "re: a"}
