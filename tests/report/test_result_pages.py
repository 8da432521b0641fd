"""The pages of `opdv eval` and `opdv diagnose`."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.data.types import Row
from megatron_opdv.evaluation.diagnosis.figures import Trajectory, diagnose
from megatron_opdv.evaluation.diagnosis.verdict import Answers
from megatron_opdv.evaluation.questions import Question, QuestionSet
from megatron_opdv.evaluation.results import Comparison, Graded, summarise
from megatron_opdv.report.cards import MAX_CARDS, sample_evenly
from megatron_opdv.report.diagnosis import write_diagnosis
from megatron_opdv.report.evaluation import write_evaluation
from tests.evaluation.benchmark_files import png
from tests.evaluation.test_evaluate import copies, data_file, engine, evaluate  # noqa: F401
from tests.processes import lines
from tests.report.runs import HOSTILE

# The red of each image's first pixel, which tells the row that it belongs to.
REDS = """all => all.map(image => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.drawImage(image, 0, 0);
    return pen.getImageData(0, 0, 1, 1).data[0];
})"""


def cells(page, table):
    """Return the texts of the table that a selector finds, row by row."""
    rows = page.locator(f"{table} tr").all()
    return [row.locator("th, td").all_inner_texts() for row in rows]


def test_before_and_after_in_a_browser(visit, evaluate, engine, copies, tiny_model, tmp_path):  # noqa: F811
    path = data_file(tmp_path / "data", ["10", "11", "12", "13"])
    engine.responses = [*"ADAA", "10", "17", "17", "13", *"BDBB", "10", "11", "12", "1 or 3"]
    models = [tiny_model("qwen3_vl"), tiny_model("qwen3_vl", tied=True)]
    evaluate("--benchmark", copies["vstar"], "--data-path", path, models=models)
    page = visit(tmp_path / "out/results.html")
    head, vstar, _, average = cells(page, "#sets")
    assert head[2:] == ["Before", "After", "Change"] and average[0] == "Average"
    assert vstar[:4] == ["V*", "4", "50.0% (15.0% to 85.0%)", "75.0% (30.1% to 95.4%)"]
    assert vstar[4].startswith("+25.0% (") and vstar[4].endswith("no clear change")
    assert [[cell.split()[0] for cell in row] for row in cells(page, ".categories")[1:]] == [
        ["direct_attributes", "3", "66.7%", "66.7%", "+0.0%"],
        ["relative_position", "1", "0.0%", "100.0%", "+100.0%"],
    ]
    assert ["ANLS", "75.0%", "75.0%"] in cells(page, "section:last-of-type .counts")
    broken, fixed = page.locator("section").last.locator(".rows").all()
    assert [part.locator("summary").inner_text() for part in (broken, fixed)] == [
        "Broken: 1 row",
        "Fixed: 2 rows",
    ]
    assert broken.locator(".reply > *").all_inner_texts() == [
        *("Answer", "13"),
        *("Before", "13", "right"),
        *("After", "1 or 3", "unread"),
    ]
    assert page.locator("section").last.locator("img").evaluate_all(REDS) == pytest.approx(
        [240, 80, 160], abs=3
    )


def test_fields_and_rows_still_wrong(visit, evaluate, engine, tiny_model, tmp_path, capsys):  # noqa: F811
    answers = [json.dumps({"total": total, HOSTILE: "x"}) for total in (10, 11, 12)]
    path = data_file(tmp_path / "data", [*answers, '{"total": 13}'])
    before = [answers[0], '{"total": 11}', "none", '{"total": 1}']
    after = [answers[0], answers[1], '{"total": 12}', '{"total": 13}']
    engine.responses = before + after
    evaluate("--data-path", path, models=[tiny_model("qwen3_vl"), tiny_model("qwen3_vl", tied=True)])

    first, second = json.loads((tmp_path / "out/results.json").read_text())["models"].values()
    for model, expected in ((first, [(0.5, 4), (1 / 3, 3)]), (second, [(1, 4), (2 / 3, 3)])):
        (score,) = model["scores"].values()
        assert list(score["fields"]) == ["total", HOSTILE]
        assert [(field["accuracy"], field["rows"]) for field in score["fields"].values()] == expected
    (change,) = second["paired"]["scores"].values()
    assert [(field["gained"], field["lost"]) for field in change["fields"].values()] == [(2, 0), (1, 0)]
    (journal,) = (tmp_path / "out" / second["folder"]).glob("*.jsonl")
    assert lines(journal)[2]["fields"] == {"total": True, HOSTILE: False}
    assert re.search(r": total +\| +4 \| +50.00 \| +100.00 \|", capsys.readouterr().out)

    page = visit(tmp_path / "out/results.html")
    _, total, hostile = cells(page, ".fields")
    assert [cell.split()[0] for cell in total] == ["total", "4", "50.0%", "100.0%", "+50.0%"]
    assert hostile[:2] == [HOSTILE, "3"]
    assert page.locator("summary").all_inner_texts() == ["Fixed: 2 rows", "Still wrong: 1 row"]
    assert page.locator(".rows").last.locator(".wrong-fields").all_text_contents() == [
        f"Wrong fields: total, {HOSTILE}",
        f"Wrong fields: {HOSTILE}",
    ]


def compared(count, text, category, image, *models):
    """Build a comparison on one set of `count` rows, in which every question, answer and response is `text`.

    Args:
        category: A function from a row's index to its category.
        image: Every row's image, as bytes.
        models: Each is a name, and a function from a row's index to its verdict, or to "skipped".
    """
    questions = [Question(index, text, (text,), {}, index, (category(index),)) for index in range(count)]

    def read(wanted):
        for question in wanted:
            yield Row(question.row, text, f"<image>{text}", (image,), bbox=(2, 2, 12, 12))

    sets = [QuestionSet("set", text, "set", questions, "", read)]
    graded = {}
    for name, verdict in models:
        verdicts = {index: verdict(index) for index in range(count) if verdict(index) != "skipped"}
        records = {index: {"response": text, "truncated": False} for index in verdicts}
        graded[name] = [Graded(records, verdicts)]
    return Comparison(sets, graded, summarise(sets, graded), {})


def test_hostile_text_stays_text_and_three_models_go_by_their_names(visit, tmp_path):
    models = [(f"{HOSTILE}{k}", lambda i, k=k: i % 3 == k) for k in range(3)]
    write_evaluation(compared(3, HOSTILE, lambda _: HOSTILE, png(9), *models), tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    for selector in ("h2", ".problem", ".reply p", ".categories tr + tr th", "article > small"):
        assert set(page.locator(selector).all_text_contents()) == {HOSTILE}
    assert page.locator("summary").all_text_contents()[-2:] == [
        f"Fixed by {HOSTILE}2: 1 row",
        f"Still wrong with {HOSTILE}2: 1 row",
    ]
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [40, 20] * 6


def test_one_model_shows_its_wrong_rows_even_where_the_image_is_damaged(visit, tmp_path):
    model = "m", [True, False, "skipped"].__getitem__
    write_evaluation(compared(3, "x" * 500, str, b"no image", model), tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert page.locator(".reply > small:last-child").all_inner_texts() == ["wrong", "skipped"]


def test_the_page_does_not_grow_with_the_rows(tmp_path):
    pages = []
    for count in (100, 1000):
        models = ("a", lambda i: i % 50 == 0), ("b", lambda i: i % 50 > 0)
        write_evaluation(compared(count, "word " * 130, str, png(9), *models), tmp_path / "page.html")
        pages.append((tmp_path / "page.html").read_text())
    assert len(pages[1]) < 1.01 * len(pages[0]) and pages[1].count("<article") == MAX_CARDS
    assert "Fixed: 980 rows <small>28 shown" in pages[1] and "40 largest of 1000" in pages[1]
    assert '"better">better' in pages[1]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 90), max_size=60))
def test_cards_are_shared_fairly(sizes):
    shown = sample_evenly([range(size) for size in sizes])
    assert sum(map(len, shown)) == min(MAX_CARDS, sum(sizes))
    for size, rows in zip(sizes, shown, strict=True):
        assert rows == sorted(set(rows)) and len(rows) >= min(size, max(map(len, shown)) - 1)


@pytest.mark.parametrize("answer", [HOSTILE, None])
def test_the_diagnosis_in_a_browser(visit, tmp_path, answer):
    ratios = {"negative": 0.1, "student": 0.2, "positive": 0.4}
    trajectories = [Trajectory(i, (), "", i > 9, i - 5.0, 1, 0.5, 0, ratios) for i in range(20)]
    answers = [
        Answers(i, HOSTILE, HOSTILE, "7", answer and i < 5, answer and i > 1, i > 2, i == 0, False)
        for i in range(20)
    ]
    found = json.loads(json.dumps(diagnose(trajectories, answers, bins=2)))
    names = dict.fromkeys(("hf_model", "data_path", "negative_view"), HOSTILE) | {"positive_view": "zoom"}
    rows = [Row(i, HOSTILE, "<image>?", (png(10 * i),), (2, 2, 12, 12), answer=answer) for i in range(20)]
    write_diagnosis(found | {"settings": names}, rows, tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    if answer:
        assert page.locator("h1").inner_text() == "Zooming helps."
        assert "25% (11% to 47%) on the full image and 90% (70% to 97%)" in page.inner_text(".verdict")
        assert page.locator("main > figure .bars p").all_inner_texts() == ["25%", "90%"]
        second, reds = "Right on the full image, wrong on the crop: 1 row", [0, 0, 10, 10]
    else:
        assert "disagree on 15% (5% to 36%)" in page.inner_text(".verdict")
        second, reds = "The responses disagree: 3 rows", [0, 0, 0, 0, 10, 10, 20, 20]
    assert page.locator("summary").all_inner_texts() == ["The crop is blank: 1 row", second]
    assert page.locator("img").evaluate_all(REDS) == pytest.approx(reds, abs=3)
    assert HOSTILE in page.locator(".reply p").all_text_contents()
    values = page.locator(".charts .bars p").all_inner_texts()
    assert values == ["0.100", "0.200", "0.400", "+0.300", "+0.300", "0%", "100%"]
    widths = [bar.bounding_box()["width"] for bar in page.locator(".charts .bars i").all()[:3]]
    assert widths == pytest.approx([widths[2] / 4, widths[2] / 2, widths[2]], abs=0.1) and widths[2] > 50
