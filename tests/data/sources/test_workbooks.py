"""Excel workbooks give the rows that their sheets show."""

import datetime
import zipfile
from decimal import Decimal

import pytest
from openpyxl import Workbook

from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.sources import workbook
from megatron_opdv.data.sources.number_format import as_shown
from megatron_opdv.errors import RowError, UserError
from tests.data.samples import GOOD

HEADER = ["Image", "Question", "x1", "y1", "x2", "y2", "Answer"]
ROW = ["a.png", "Why?", 10, 20, 50, 50, "A"]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture
def save(tmp_path):
    """A function that writes its rows to a workbook, applies `change` to the sheet, and returns the path."""

    def write(*rows, change=lambda sheet: None):
        book = Workbook()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def rewritten(path, change, member=SHEET):
    """Apply `change` to the bytes of one member of the workbook's zip, in place. Returns `path`."""
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in parts.items():
            new.writestr(name, change(content) if name == member else content)
    return path


def test_a_sheet_as_people_lay_it_out_equals_json(save, data):
    def change(sheet):
        sheet.merge_cells("B4:B6")
        sheet.parent.create_sheet("Notes", 0).append(["Read me first"])
        old = sheet.parent.create_sheet("Old")
        old.append(HEADER)
        old.sheet_state = "hidden"
        sheet["XFD9"] = "far away"

    lines = [["Our signs"], [], [None, *HEADER], [None, *ROW], [], [None, None, *ROW[1:]], [None, *HEADER]]
    rows, wanted = open_rows(save(*lines, change=change)), open_rows(data(GOOD))[0]
    assert [row.where.rpartition(", ")[2] for row in rows] == ["row 4", "row 6"]
    for row in rows:
        assert (row.problem, row.images, row.bbox, row.answer) == (
            wanted.problem,
            wanted.images,
            wanted.bbox,
            "A",
        )


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (4.7, "0.00", "4.70"),
        (7, "000", "007"),
        (-7, "000", "-007"),
        (0.125, "0.0%", "12.5%"),
        (0.5, "#,##0%", "50%"),
        (0.1 + 0.2, "General", "0.3"),
        (12345678901234, "General", "12345678901234"),
        (1234.5, "#,##0.00", "1,234.50"),
        (12.3456, "#,##0.00", "12.35"),
        (2.675, "0.00", "2.68"),
        (15.9, '"$"#,##0.00', "$15.90"),
        (15.9, "#,##0.00\\ [$€-407]", "15.90 €"),
        (1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$1,234.50"),
        (12.3456, "0.00_);(0.00)", "12.35"),
        (-12.3456, "0.00_);[Red](0.00)", "(12.35)"),
        (7, '0" %"', "7 %"),
        (7, "0\\%", "7%"),
        (0.12345, "#,##0.0%", "12.3%"),
        (2.5, '0.0 "kg"', "2.5 kg"),
        (0.5, "# ?/?", "1/2"),
        (2.3333, "# ??/??", "2 1/3"),
        (0.5, "#.##", ".5"),
        (-3, "0.0", "-3.0"),
        (7, "000", "007"),
        (0, '0;-0;"none"', "none"),
        (5551234567, "000-000-0000", "555-123-4567"),
        (1234567, "#,##0.0,", "1,234.6"),
        (12.5, "@", "12.5"),
        (True, "General", "true"),
    ],
)
def test_an_answer_is_what_the_cell_shows_and_a_box_stays_exact(save, value, style, shown):
    def change(sheet):
        sheet["G2"].number_format, sheet["C2"].number_format = style, "0"

    row = open_rows(save(HEADER, ["a.png", "Why?", 10.25, 20, 50, 50, value], change=change))[0]
    assert row.answer == shown and row.bbox[0] == 10.25


@pytest.mark.parametrize(
    ("value", "cause"),
    [("=1+1", "formula with no result"), ("#N/A", "the error #N/A"), (datetime.date(2020, 1, 2), "as Text")],
)
def test_a_cell_whose_text_is_unknown_makes_one_bad_row(save, value, cause):
    rows = open_rows(save([*HEADER, "note"], [*ROW[:-1], value], [*ROW, value]))
    with pytest.raises(RowError, match=f"book.xlsx, row 2: cell G2 .*{cause}"):
        rows[0]
    assert rows[1].answer == "A"


@pytest.mark.parametrize("number_format", ["?/8", "0.00E+00", "[>9]0;0.0"])
def test_a_number_format_that_is_not_read_makes_a_bad_row(number_format):
    with pytest.raises(ValueError, match="format it as Text"):
        as_shown(Decimal("0.5"), number_format)


def test_hidden_rows_are_named_and_keep_their_places(save):
    def change(sheet):
        sheet.row_dimensions[3].hidden = True

    rows = open_rows(save(HEADER, ROW, ROW, [*ROW[:-1], "B"], change=change))
    assert [rows[0].answer, rows[2].answer] == ["A", "B"]
    with pytest.raises(RowError, match=r"book\.xlsx, row 3: the row is hidden"):
        rows[1]


def test_a_formula_gives_its_stored_result(save):
    path = rewritten(
        save(HEADER, [*ROW[:-1], "=1+1"]),
        lambda xml: xml.replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>"),
    )
    assert open_rows(path)[0].answer == "2"


def test_workbooks_that_are_refused(save, monkeypatch):
    def refused(path, cause):
        with pytest.raises(UserError, match=f"book.xlsx.*{cause}"):
            open_rows(path)

    refused(save(["a", "b"], [1, 2]), "no sheet has a `problem` column")
    refused(save([*HEADER, "answer"], ROW), "two `answer` columns")
    refused(
        save(HEADER, ROW, change=lambda sheet: sheet.parent.create_sheet("B").append(HEADER)),
        "hide all but one",
    )
    refused(save([*HEADER, *map(str, range(300))]), "more than 256 columns")
    refused(rewritten(save(HEADER, ROW), lambda xml: xml[:-90]), "damaged")
    for member in (SHEET, "xl/workbook.xml", "xl/styles.xml"):
        entity = b'<!DOCTYPE a [<!ENTITY b "c">]>'
        refused(rewritten(save(HEADER, ROW), lambda xml, entity=entity: entity + xml, member), "XML entities")
    monkeypatch.setattr(workbook, "load_workbook", None)  # the size is refused before anything is parsed
    refused(rewritten(save(HEADER, ROW), lambda xml: xml + b" " * workbook.MAX_BYTES), "over 128 MiB")
