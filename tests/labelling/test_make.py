"""`make_rows` and its options, called from Python."""

import json

import pytest

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.make import make_rows
from megatron_opdv.labelling.options import MakeOptions
from tests.labelling.sources import files, make, photo, voc


def test_the_function_writes_what_the_command_does_and_prints_nothing(source, out, tmp_path, capsys):
    photo(voc(source) / "c.png")
    notes = []
    options = MakeOptions(source=str(source), output=str(out), question="Which animal?")
    made = make_rows(options, notes.append)
    assert capsys.readouterr().out == ""
    assert notes == ["--question does not name the red box, so it may fit several places in a photo"]
    assert sum(made.rows.values()) == 3
    assert made.photos == {"train.jsonl": 1, "test.jsonl": 1}
    assert made.left_out == [f"1 images with no box (first: {source / 'c.png'})"]
    assert made.has_answers and not made.was_finished
    assert make_rows(options).was_finished

    assert make(source, tmp_path / "command", "--question", "Which animal?") == 0
    assert files(out) == files(tmp_path / "command")


def test_a_source_with_labels_loads_no_model_under_keep_labels(source, out):
    made = make_rows(MakeOptions(source=voc(source), output=out, hf_model=out / "absent", keep_labels=True))
    assert made.notes == []
    assert json.loads((out / "make.json").read_text())["settings"]["--hf-model"] is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"held_out": 1}, "--held-out must be"),
        ({"regions": 0}, "--regions must be"),
        ({"boxes_on": "sideways"}, "--boxes-on must be upright or stored"),
        ({"question": ""}, "--question must be"),
        ({"keep_labels": True}, "without --hf-model"),
        ({"limits": ImageLimits(max_pixels=4096)}, "without --hf-model"),
        ({"output": "photos/"}, "--output is the source itself"),
    ],
)
def test_the_options_check_themselves(values, message):
    with pytest.raises(UserError, match=message):
        MakeOptions(**{"source": "photos", "output": "rows"} | values)
