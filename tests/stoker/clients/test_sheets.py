"""A workbook is read as it is shown, and written with the values and formats that it had."""

import datetime
import json
import re
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from stoker.clients import BatchSummary, ClientError, aanswer_rows, arun_batch
from stoker.clients.batch import run, xlsx
from tests.stoker.clients.servers import results, saying
from tests.stoker.clients.test_batch import SAMPLES
from tests.stoker.clients.test_inputs import outline, read
from tests.stoker.clients.test_tables import table

NOON = datetime.datetime.fromisoformat("2026-03-04 12:30:45")
ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
SHOWN = [
    (0.4, "0%", "40%"),
    (0.285, "0%", "29%"),
    (501, "00000", "00501"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (1234567.891, "#,##0.00", "1,234,567.89"),
    (1.005, '"$"0.00', "$1.01"),
    (9.5, "[$£-809]#,##0.00", "£9.50"),
    (-1234.5, "#,##0;[Red](#,##0)", "(1,235)"),
    (-12, ACCOUNTING, "$(12.00)"),
    (0, ACCOUNTING, "$-"),
    (1500000, '0.0,,"M"', "1.5M"),
    (-2, '[>=1000]0.0,"k";0', "-2"),
    (2, "[$-409]0.00", "2.00"),
    (1.5, "# ?/?", "1 1/2"),
    (12345, "0.00E+00", "1.23E+04"),
    (1 / 3, "General", "0.333333333"),
    (4006381333931, "General", "4006381333931"),
    (True, "General", "TRUE"),
    ("007", "@", "007"),
    ("7", '"No. "@', "No. 7"),
    ("    return x ", "General", "    return x"),
    (NOON, "mm-dd-yy", "2026-03-04"),
    (NOON, "dd.mm.yyyy hh:mm", "04.03.2026 12:30"),
    (NOON, "[$-409]mmmm d, yyyy;@", "March 4, 2026"),
    (NOON.time(), "h:mm AM/PM", "12:30 PM"),
    (datetime.timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
    (datetime.time(0, 1, 15, 500_000), "mm:ss.0", "01:15.5"),
]


def workbook(*rows, merges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for area in merges:
        book.active.merge_cells(area)
    return book


def rows_of(book, *changes, **options):
    """Each change is a pattern and its replacement, for XML that openpyxl would not write."""
    book.save("saved.xlsx")
    with zipfile.ZipFile("saved.xlsx") as saved, zipfile.ZipFile("a.xlsx", "w") as changed:
        for name in saved.namelist():
            content = saved.read(name)
            for pattern, replacement in changes:
                content = re.sub(pattern, replacement, content)
            changed.writestr(name, content)
    return read("a.xlsx", Path("a.xlsx").read_bytes(), **options)


@pytest.mark.parametrize("is_from_a_mac", [False, True])
async def test_the_model_reads_what_is_shown_and_the_output_keeps_value_and_format(server, is_from_a_mac):
    book = workbook(["prompt"])
    if is_from_a_mac:
        book.epoch = CALENDAR_MAC_1904
    for line, (value, number_format, _) in enumerate(SHOWN, 2):
        book.active.cell(line, 1, value).number_format = number_format
    book.save("a.xlsx")
    await arun_batch("a.xlsx", server.url, "out.xlsx", concurrency=1)
    assert server.prompts == [text for _, _, text in SHOWN]
    written = openpyxl.load_workbook("out.xlsx").active["A"][1:]
    assert [(cell.value, cell.number_format) for cell in written] == [case[:2] for case in SHOWN]


async def test_text_gets_what_is_shown_and_a_table_with_types_the_values(server):
    book = workbook(["id", "region", "share", "zip"], [7, "North", 0.4, 501], [8, None, -0.05, 2134])
    book.active.merge_cells("B2:B3")
    for column, number_format in (("A", "0"), ("C", "0%"), ("D", "00000")):
        for cell in book.active[column]:
            cell.number_format = number_format
    book.save("a.xlsx")
    options = {"template": "{region} {share} {zip}", "concurrency": 1}
    rows = await aanswer_rows("a.xlsx", server.url, "out.csv", **options)
    assert server.prompts == ["North 40% 00501", "North -5% 02134"]
    assert table("out.csv")[2][:4] == ["8", "North", "-5%", "02134"]
    assert [line["id"] for line in results("out.csv.results")] == [7, 8]
    await arun_batch("a.xlsx", server.url, "out.parquet", **options)
    assert table("out.parquet")[2][:4] == list(rows[1].values())[:4] == [8, "North", -0.05, 2134]


@pytest.mark.parametrize(("number", "value", "text"), [(44, -12, "$(12.00)"), (31, 46085, "2026-03-04")])
def test_formats_that_a_file_names_only_by_number(number, value, text):
    book = workbook(["prompt"], [value])
    book.active["A2"].number_format = "0%"
    assert outline(rows_of(book, (b'numFmtId="9"', b'numFmtId="%d"' % number))) == [text]


def test_merges_fill_their_area_but_make_no_rows_and_no_header():
    book = workbook(
        ["Question", None, "Notes"],
        ["a", "b", "c"],
        ["tall", "one", "x"],
        [],
        ["wide", None, "y"],
        merges=["A1:B1", "A3:A4", "B3:B4", "C3:C4", "A5:B5"],
    )
    assert outline(rows_of(book, template="{b} {c}")) == ["one x", "wide y"]
    book = workbook(["prompt", "Stars"], [None, "food", "room"], ["Hi", 1, 2], merges=["A1:A2", "B1:C1"])
    assert outline(rows_of(book, template="{food} {prompt}")) == ["1 Hi"]


def test_a_cell_with_no_value_to_show_fails_the_rows_that_use_it():
    book = workbook(["a", "b"], ["one_x000D_\ntwo", "=1+1"], ["x", "#N/A"], [None, "=2+2"])
    assert outline(rows_of(book, column="a")) == ["one\ntwo", "x", 4]
    unsaved, error, _ = rows_of(book, column="b")
    assert "cell B2 is a formula with no saved value" in unsaved.problem
    assert "shows the error #N/A" in error.problem
    assert outline(rows_of(book, template="{a}: {b}")) == [2, "x: #N/A", 4]

    zero = (rb"</f><v ?(/>|></v>)", b"</f><v>0</v>")
    assert outline(rows_of(book, zero, column="b")) == [2, 3, 4]
    assert outline(rows_of(book, zero, (b' fullCalcOnLoad="1"', b""), column="b")) == ["0", 3, "0"]


async def test_hidden_rows_and_columns_are_read_and_stay_hidden(server, caplog):
    book = workbook(["prompt", "secret", "sum"], ["a", "x", "#REF!"], ["b", "y", "=1+1"])
    book.active.row_dimensions[3].hidden = True
    book.active.column_dimensions["A"].width = 40
    book.active.column_dimensions["B"].hidden = True
    draft = book.create_sheet("Draft", 0)
    draft.append(["prompt"])
    draft.append(["old"])
    draft.sheet_state = "hidden"
    book.active = 1
    book.save("a.xlsx")
    await arun_batch("a.xlsx", server.url, "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [row[:4] for row in sheet.values][1:] == [
        ("a", "x", "#REF!", "re: a"),
        ("b", "y", "=1+1", "re: b"),
    ]
    assert [sheet.row_dimensions[line].hidden for line in (2, 3)] == [False, True]
    assert (sheet.column_dimensions["A"].width, sheet.column_dimensions["B"].hidden) == (40, True)
    assert (sheet["C2"].data_type, sheet["C3"].data_type) == ("e", "s")
    assert "hidden rows are answered too" in caplog.text


@pytest.mark.parametrize("row", [["great", "prompt"], ["prompt"]])
def test_a_row_of_a_sheet_is_not_taken_for_its_header(row):
    with pytest.raises(ClientError, match=r"It has: note, speed\. Line 4"):
        rows_of(workbook(["note", "speed"], ["fine", "slow"], [], row, ["poor", "slow"]))


async def test_answers_that_the_last_release_stored_for_a_workbook_are_not_paid_for_again(server):
    """That run sent `0.4` for the second row, and stored an empty answer for the third."""
    book = workbook(["name", "value"], ["date ", NOON.date()], ["share", 0.4], ["count", 12])
    book.active["B3"].number_format = "0%"
    book.save("a.xlsx")
    shutil.copy(SAMPLES / "batch-v1-workbook.jsonl", "out.jsonl")
    summary = await arun_batch("a.xlsx", server.url, "out.jsonl", template="{name}: {value}", concurrency=1)
    assert summary == BatchSummary(rows=3, resumed=1)
    assert server.prompts == ["share: 40%", "count: 12"]
    assert not list(Path().glob("*edited*"))


async def test_a_text_too_long_for_a_cell_goes_on_in_further_columns_and_is_read_back_whole(server):
    text = "😀" * 20_000 + "\x0b_x000D_" + "=" * 30_000
    server.script = lambda *_: saying(text)
    await arun_batch(["a"], server.url, "out.xlsx")
    header, row = table("out.xlsx")
    assert header[1:5] == ["answer", "answer (continued 1)", "answer (continued 2)", "finish_reason"]
    assert max(len(part.encode("utf-16-le")) // 2 for part in row[1:4]) == xlsx.MAX_CELL_CHARS
    assert outline(read("b.xlsx", Path("out.xlsx").read_bytes(), column="answer")) == [text]


def save_prompts(name, count):
    prompts = [f"p{number}" for number in range(count)]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table({"prompt": prompts}), name)
        return
    forms = {
        "a.txt": "\n\n".join(prompts),
        "a.csv": "Title\n\nid,prompt\n" + "".join(f'1,"{prompt}\nmore"\n,\n' for prompt in prompts),
        "a.jsonl": "# mine\n" + "\n".join(map(json.dumps, prompts)),
        "a.json": json.dumps([{"prompt": prompt, "stop": ["]"]} for prompt in prompts]),
    }
    Path(name).write_text(forms[name])


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json", "a.parquet"])
async def test_too_many_rows_are_refused_before_they_are_read(server, name, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_ROWS", 3)
    save_prompts(name, 3)
    assert (await arun_batch(name, server.url, "fits.xlsx", dry_run=True)).rows == 3
    save_prompts(name, 4)
    assert (await arun_batch(name, server.url, "trial.xlsx", dry_run=True, limit=3)).rows == 3
    monkeypatch.delattr(run, "scan_input")
    with pytest.raises(ClientError, match="at most 3 rows"):
        await arun_batch(name, server.url, "out.xlsx")


async def test_too_many_columns_are_refused_before_any_request(server):
    row = {f"c{number}": "x" for number in range(xlsx.MAX_COLUMNS - 2)}
    with pytest.raises(ClientError, match="at most 16,384 columns"):
        await arun_batch([row], server.url, "out.xlsx", column="c0")
    assert not server.bodies


@pytest.fixture
def months():
    book = workbook(["prompt"], ["may"])
    book.active.title = "May"
    for title, state in (("Old", "hidden"), ("June 2026", "visible"), ("1", "visible")):
        sheet = book.create_sheet(title)
        sheet.sheet_state = state
        sheet.append(["prompt"])
        sheet.append([title.lower()])
    book.create_sheet("Notes").append(["who", "when"])
    book.create_sheet("Blank")
    book.save("months.xlsx")
    return "months.xlsx"


@pytest.mark.parametrize(
    ("sheet", "prompt"),
    [
        (None, "may"),
        ("June 2026", "june 2026"),
        (" JUNE 2026", "june 2026"),
        (2, "june 2026"),
        ("1", "1"),
        ("old", "old"),
    ],
)
async def test_a_sheet_is_picked_by_its_name_or_its_number(server, months, sheet, prompt):
    await aanswer_rows(months, server.url, sheet=sheet)
    assert server.prompts == [prompt]


@pytest.mark.parametrize(
    ("sheet", "cause"),
    [
        ("July", "no sheet 'July'.*It has: 'May', 'June 2026'"),
        ("9", "no sheet '9'"),
        ("Notes", "Sheet 'Notes' has no `prompt` column.*who, when"),
        ("Blank", "Sheet 'Blank' of months.xlsx is empty"),
    ],
)
async def test_a_wrong_sheet_is_refused(server, months, sheet, cause):
    with pytest.raises(ClientError, match=cause):
        await aanswer_rows(months, server.url, sheet=sheet)


async def test_only_a_workbook_has_sheets_and_each_has_its_own_output(server, months):
    Path("in.csv").write_text("prompt\na")
    with pytest.raises(ClientError, match="not an XLSX workbook"):
        await aanswer_rows("in.csv", server.url, sheet="May")
    await arun_batch(months, server.url, "out.csv")
    assert (await arun_batch(months, server.url, "out.csv", sheet="May")).resumed == 1
    with pytest.raises(ClientError, match="another input file or sheet"):
        await arun_batch(months, server.url, "out.csv", sheet="June 2026")
