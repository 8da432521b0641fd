import pytest

from megatron_opdv import cli
from megatron_opdv.evaluation import loading
from megatron_opdv.labelling import labeller, questions
from megatron_opdv.labelling.output import NO_ZOOM_NEEDED
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Response
from tests.labelling.sources import SIZE, files, left_out, make, read, voc
from tests.rollout.fake_server import CHAT, FakeServer

ONE = {"a.png": [("sign", (20, 30, 60, 50))]}


@pytest.mark.parametrize(
    ("question", "answer", "given"),
    [
        ("What is the 28.00 in the red box?", "28.00", True),
        ('What does "Payable" say in the red box?', "payable", True),
        ("Which dog is in the red box? Answer with a word or two.", "dog", True),
        ("Is the red box around a king or a queen?", "king", False),
        ("What is in the red box? Choose from cat, dog, cow.", "dog", False),
        ("What is in the red box?\nA. cat\nB. dog", "dog", False),
        ("What colour is the car in the red box?", "red", False),
        ("What follows 12.50 in the red box?", "12", False),
        ("Which category is in the red box?", "cat", False),
        ("Name a letter in the red box.", "A", False),
        (questions.DEFAULT_QUESTION, "inside", False),
    ],
)
def test_gives_away(question, answer, given):
    assert questions.gives_away(f"<image>\n{question}", answer) is given


class ScriptedEngine:
    """Stands in for a model. A text that ends in ".." counts as cut at the token limit.

    Args:
        written: The replies when it is asked to write questions.
        on_crop: The answers on a crop, by a word of the question.
        on_image: The answer on the whole image.
        batches: Gets the views of each batch.
    """

    def __init__(self, builder, written, on_crop, on_image, batches):
        self.builder = builder
        self.written = written
        self.on_crop = on_crop
        self.on_image = on_image
        self.batches = batches

    def generate(self, requests, sampling):
        views = [request.prompt.view for request in requests]
        self.batches.append(views)
        responses = []
        for view in views:
            texts = self._replies(view)
            assert len(texts) == sampling.n
            responses.append([self._response(text) for text in texts])
        return responses

    def close(self):
        pass

    def _replies(self, view):
        if labeller.WRITE_QUESTION in view.text:
            return self.written
        if view.images[0].size == SIZE:
            return [self.on_image]
        return next(answers for word, answers in self.on_crop.items() if word in view.text)

    def _response(self, text):
        return Response(tuple(self.builder.encode(text)), truncated=text.endswith(".."))


@pytest.fixture
def scripted(tiny_model, monkeypatch):
    """scripted(written, on_crop, on_image) installs a ScriptedEngine, and returns the flags that use it."""
    folder = tiny_model("qwen3_vl")

    def script(written, on_crop, on_image):
        engine = ScriptedEngine(load_prompt_builder(folder), written, on_crop, on_image, script.batches)
        monkeypatch.setattr(loading, "embedded_engine", lambda model: engine)
        return "--hf-model", folder

    script.batches = []
    return script


def test_only_consistent_answers_that_the_question_does_not_hold_are_kept(scripted, source, out, capsys):
    written = [
        "What word is in the red box?\nSTOP",
        "How many dots has the red box?",
        "What is the STOP in the red box?",
    ]
    on_crop = {
        "word is": ["STOP.", "SHOP", "stop", "Stop"],
        "dots": ["2", "2", "3", "4"],
        "the STOP": ["STOP"] * 4,
    }
    flags = scripted(written, on_crop, "SHOP")
    assert make(voc(source, ONE), out, *flags) == 0
    (row,) = read(out)
    assert row["problem"] == "<image>\nWhat word is in the red box? Answer with a word or a short phrase."
    assert (row["answer"], row["bbox"], row["model_labelled"]) == ("STOP", [11, 21, 69, 59], str(flags[1]))
    assert row["category"] == "sign"
    assert left_out(out) == {"questions whose answers on the crop disagree": 1, questions.GIVES_AWAY: 1}
    assert "model-labelled" in capsys.readouterr().out
    crop = scripted.batches[0][0].images[0]
    assert crop.size == (116, 76) and crop.getpixel((9, 32))[0] > 240  # the red line is in it
    assert cli.main(["data", "check", str(out / "train.jsonl")]) == 0


def test_a_question_that_is_not_tied_to_the_box_gives_way_to_the_plain_one(scripted, source, out):
    flags = scripted(["What is the price?", "12.50", "What is on the left?"], {"inside": ["12.50"] * 4}, "9")
    assert make(voc(source, ONE), out, *flags) == 0
    assert [row["problem"] for row in read(out)] == [f"<image>\n{questions.DEFAULT_QUESTION}"]
    assert left_out(out) == {labeller.SEVERAL_PLACES: 2, "replies that hold no question": 1}


@pytest.mark.parametrize("answer", ["It is a long..", "", "?"])
def test_a_cut_or_empty_answer_is_no_answer(answer, scripted, source, refused):
    flags = scripted(None, {"Why": [answer] * 4}, "9")
    assert "1 questions whose answers" in refused(voc(source, ONE), *flags, "--question", "Why?")


def test_what_the_student_knows_is_dropped_from_training_alone(scripted, source, out):
    flags = scripted(
        ["What word is in the red box?", "What digit is in the red box?", "No."],
        {"word is": ["go"] * 4, "digit": ["7"] * 4},
        "It is 7.",
    )
    photos = {f"{n}.png": [*ONE["a.png"], ("wall", (0, 0, 150, 100))] for n in range(4)}
    assert make(voc(source, photos), out, *flags, "--held-out", 0.25) == 0
    assert [row["answer"] for row in read(out, "train")] == ["go"] * 3
    assert [row["answer"] for row in read(out, "test")] == ["go", "7"]
    assert left_out(out)[NO_ZOOM_NEEDED] == 3
    assert left_out(out)["boxes over a tenth of their image, which need no zoom"] == 4
    assert list(map(len, scripted.batches)) == [4, 8, 8]
    assert len(files(out / "images")) == 4


def test_a_model_answers_on_a_crop_without_the_red_box(scripted, source, out):
    flags = scripted(None, {"sign": ["STOP"] * 4}, "SHOP")
    assert make(voc(source, ONE), out, *flags, "--no-red-box", "--question", "What does the sign say?") == 0
    assert [row["answer"] for row in read(out)] == ["STOP"]
    crop = scripted.batches[0][0].images[0]
    assert crop.size == (116, 76) and crop.getchannel("R").getextrema()[1] < 128


def test_the_embedded_engine_with_random_weights_agrees_on_nothing(tiny_model, source, refused):
    said = refused(voc(source, ONE), "--hf-model", tiny_model("qwen3_vl"))
    assert "1 questions whose answers on the crop disagree" in said


def test_a_server_answers(tiny_model, source, out):
    folder = tiny_model("qwen3_5", tied=True)
    builder = load_prompt_builder(folder)
    server = FakeServer(find_model(folder), builder)

    def says(text):
        def change(reply):
            for choice in reply["choices"]:
                ids = choice["token_ids"] = builder.encode(text) + choice["token_ids"][-1:]
                choice["logprobs"]["content"] = [{"logprob": -1.0}] * len(ids)

        return change

    server.faults[CHAT] = [None, says("seven"), says("one")]
    try:
        flags = "--hf-model", folder, "--rollout-url", server.url, "--question", "What is in the red box?"
        assert make(voc(source, ONE), out, *flags) == 0
    finally:
        server.stop()
    assert [row["answer"] for row in read(out)] == ["seven"]
    assert [body["n"] for body in server.bodies(CHAT)] == [1, 4, 1]


def test_a_label_is_the_answer_without_its_heading(scripted, source, out):
    flags = scripted([], {"red box": ["Answer: 7.50.", "answer: 7.50", "7.50", "Answer:"]}, "no")
    assert make(voc(source, ONE), out, *flags, "--question", "What is in the red box?") == 0
    assert [row["answer"] for row in read(out)] == ["7.50"]
