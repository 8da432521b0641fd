import re

from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.cli import main
from megatron_opdv.report import write_report
from megatron_opdv.report.charts import format_number, line_chart
from megatron_opdv.report.run import CURVES, MORE_CURVES
from megatron_opdv.run.reader import read_runs
from tests.report.runs import HOSTILE, healthy, write_run, write_sample


def test_points_lie_where_the_axes_say():
    chart = line_chart([[(1, 2.0), (5, -1.0), (10, 3.0)], []], format_number)
    xs, ys = ({label: place for place, label in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert (xs["0"], xs["10"], ys["3"], ys["-1"]) == (0, 100, 0, 100)
    assert [curve.points for curve in chart.curves] == [[(10, ys["2"]), (50, ys["-1"]), (100, ys["3"])]]


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    run = write_run(
        tmp_path / "run", [healthy(step, loss=9.0 if step == 7001 else 1.0) for step in range(1, 10_001)]
    )
    for step in range(100, 10_001, 100):
        write_sample(run, step)
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert len(page) < 400_000 and re.findall(r"<summary>Step (\d+)", page) == [
        "10000",
        "6700",
        "3400",
        "100",
    ]
    chart = line_chart([read_runs([run])[0].series("loss")], format_number)
    assert chart.y_ticks[-1] == (0, "10") and min(y for _, y in chart.curves[0].band) == 10


def test_held_out_accuracy_starts_before_training(tmp_path):
    run = write_run(tmp_path / "run", [healthy(1), healthy(2) | {"eval/accuracy": 0.75}])
    (run / "validation").mkdir()
    (run / "validation/step_000000.jsonl").write_text('{"correct": true}\n' + '{"correct": false}\n' * 3)
    write_report([run], tmp_path / "page.html")
    assert "25% → 75%" in (tmp_path / "page.html").read_text()


def test_a_run_in_progress_or_resumed(tmp_path):
    run = write_run(tmp_path / "run", [healthy(1), healthy(2), healthy(3), healthy(2, loss=5)])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('\0\0\n{"step": 3, "loss": NaN}\n{"step": 4, "lo')
    (write_sample(run, 1) / "sample.json").write_text('{"step": 1, "resp')
    (write_sample(run, 2) / "negative.jpg").write_bytes(b"\xff\xd8\xff")
    (found,) = read_runs([run])
    assert found.series("loss") == [(1, 1), (2, 5)] and found.damaged_lines == 1
    write_report([run], tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == 2
    (run / "metrics.jsonl").unlink()
    write_report([run], tmp_path / "page.html")
    assert "no step yet" in (tmp_path / "page.html").read_text()


def test_mistakes_are_named_and_cost_no_file(tmp_path, capsys):
    run = write_run(tmp_path / "run", [healthy(1)])

    def refused(*arguments):
        assert main(["report", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert f"such as {run}" in refused(tmp_path)
    assert "ends in .html" in refused(run, "--output", run / "metrics.jsonl")
    assert "cannot write" in refused(run, "--output", run / "config.json/page.html")
    for content, message in (('{"format_version": 2}', "Upgrade"), ("{", "damaged"), ("{}", "a model's")):
        (run / "config.json").write_text(content)
        assert message in refused(run)
    assert sorted(path.name for path in run.iterdir()) == ["config.json", "metrics.jsonl"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)
KEYS = st.sampled_from([*CURVES, *MORE_CURVES, "time/rollout"])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 10**9) | VALUES, st.dictionaries(KEYS, st.floats() | VALUES))),
    VALUES,
    VALUES,
)
def test_any_values_give_a_page(tmp_path_factory, lines, one, other):
    metrics = [healthy(1), *({"step": step} | values for step, values in lines)]
    run = write_run(tmp_path_factory.mktemp("any") / "run", metrics, train_iters=one, hf_model=other)
    write_sample(
        run, 0, problem=one, answer=other, responses=[one, {"tokens": one, "margins": other, "correct": one}]
    )
    write_report([run], run / "report.html")
    assert not re.search(r'(style|points)="[^"]*(nan|inf)', (run / "report.html").read_text())


def test_two_runs_in_a_browser(visit, tmp_path):
    first = write_run(tmp_path / "a/run", [healthy(step) for step in range(1, 21)], lr=1e-6)
    faulty = [healthy(step, trust_fraction=0.0 if 5 < step < 13 else 0.5) for step in range(1, 21)]
    second = write_run(tmp_path / "b/run", faulty, lr=2e-6)
    write_sample(first, 20)
    assert main(["report", str(first), str(second), "--output", str(tmp_path / "both.html")]) == 0
    page = visit(tmp_path / "both.html")

    loss = page.locator(".chart", has_text="Loss")
    assert loss.locator("polyline").count() == 2
    loss.locator(".tooltip").nth(3).hover()
    assert loss.locator(".tooltip p:visible").inner_text() == "step 4\na/run 0.25\nb/run 0.25"
    assert "b/run · From step 10, last at step 12" in page.locator(".warning").inner_text()
    assert page.locator(".bars p").all_inner_texts()[::2] == [
        "6 s 60% · a/run",
        "3 s 30% · a/run",
        "1 s 10% · a/run",
    ]
    assert page.locator("table").first.locator("code").all_inner_texts() == ["--lr"]
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [40] * 3
    assert page.locator(".reply > small").all_inner_texts() == ["2 × ✓ right", "1 × ✗ wrong"]
    styles = page.locator(".reply span").evaluate_all(
        "all => all.map(span => getComputedStyle(span)).map(s => [s.backgroundColor, s.borderBottomWidth])"
    )
    assert styles[1:3] == [["rgba(230, 130, 0, 0.4)", "0px"], ["rgba(0, 114, 178, 0.6)", "2px"]]
    assert styles[0][1] == "0px"  # a margin of exactly zero is outside the trust region


def test_hostile_text_stays_text(visit, tmp_path):
    name = HOSTILE.replace("/", "")
    runs = [
        write_run(tmp_path / f"{name}{i}", [healthy(1)], hf_model=HOSTILE, **{HOSTILE: i}) for i in range(2)
    ]
    response = {"tokens": [HOSTILE, "x" * 500], "margins": [1, 1], "correct": HOSTILE}
    write_sample(runs[0], 1, problem=HOSTILE, answer=HOSTILE, responses=[response])
    write_report(runs, tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    for selector in (".problem", ".reply span", "bdi"):
        assert page.locator(selector).first.text_content() == HOSTILE
    assert page.locator("img").count() == 3 and name in page.title()
