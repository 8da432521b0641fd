"""Filling in a JSON template: what is made of a model's continuations, and that they are the model's own."""

import json
import random

import pytest
import torch

from megatron_opdv.config.json_template import parse_template
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.types import Prompt, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Engine, Request, Response, Sampling
from megatron_opdv.rollout.template_filler import TemplateFiller


class Scripted(Engine):
    """Goes on from each opening with the text that `script` has for it, as far as the limit allows."""

    def __init__(self, prompts, end_id, script):
        self.prompts = prompts
        self.end_id = end_id
        self.script = script
        self.longest = 0  # opening and continuation together

    def generate(self, requests, sampling):
        rollouts = []
        for request in requests:
            opening = request.prompt.token_ids.tolist()
            self.longest = max(self.longest, len(opening) + sampling.max_tokens)
            ids = [
                token
                for character in self.script[self.prompts.decode(opening)]
                for token in self.prompts.encode(character)
            ]
            ids.append(self.end_id)
            truncated = len(ids) > sampling.max_tokens
            rollouts.append([Response(tuple(ids[: sampling.max_tokens]), truncated=truncated)])
        return rollouts


@pytest.fixture(scope="module")
def fill(tiny_model):
    """fill(template, script) is the text of the filled-in template, and whether it was cut."""
    source = find_model(tiny_model("smolvlm"))
    prompts = load_prompt_builder(source.folder)

    def run(template, script, max_tokens=200, rows=1):
        engine = Scripted(prompts, source.end_ids[0], script)
        filler = TemplateFiller(engine, parse_template(template), prompts, source.end_ids)
        request = Request(Prompt(View("?"), torch.zeros(0, dtype=torch.long), {}), seed=0, row=0)
        (response,) = filler.generate([request] * rows, Sampling(1, max_tokens, temperature=0))[0]
        assert engine.longest <= max_tokens
        assert response.truncated != (response.token_ids[-1] in source.end_ids)
        return prompts.decode(response.token_ids), response.truncated

    return run


@pytest.mark.parametrize(
    ("example", "continuation", "value"),
    [
        ('""', '12/02/2018", "cash": "5"}', '"12/02/2018"'),
        ('""', '"}', '""'),
        ('""', r'Joe\"s café"', r'"Joe\"s café"'),
        (
            '""',
            'an address that is longer than the first try"',
            '"an address that is longer than the first try"',
        ),
        ('""', "never closed", "null"),
        ('""', 'two\nlines"', "null"),
        ('""', 'a<end_of_utterance>"', "null"),
        ("0", ' 12.50, "date"', "12.50"),
        ("0", ' "12.50",', "12.50"),
        ("0", " -3\n}", "-3"),
        ("0", " 7", "7"),
        ("0", " 12345678901234567890.25}", "12345678901234567890.25"),
        ("0", " 1,234.50}", "null"),
        ("0", " 007}", "null"),
        ("0", ' "RM 14.10"', "null"),
        ("0", ' {"total": 3}', "null"),
        ("false", " true}", "true"),
        ("false", " 1}", "null"),
    ],
)
def test_a_value_is_read_to_its_end_or_is_null(fill, example, continuation, value):
    opening = '{"k": "' if example == '""' else '{"k":'
    assert fill(f'{{"k": {example}}}', {opening: continuation}) == (f'{{"k": {value}}}', False)


def test_whatever_the_model_writes_the_answer_parses_and_has_the_keys(fill):
    generator = random.Random(0)
    pieces = [*'"\\,{}:.- \n019ué', "true", "\\u12", "\\ud800"]
    kinds_read = set()
    for _ in range(200):
        openings = '{"größe \\"1\\"": "', '{"n":', '{"b":'
        script = {
            opening: "".join(generator.choices(pieces, k=generator.randrange(8))) for opening in openings
        }
        text, _ = fill(r'{"größe \"1\"": "", "n": 0, "b": false}', script)
        answer = json.loads(text)
        assert list(answer) == ['größe "1"', "n", "b"]
        for value, kinds in zip(answer.values(), [{str}, {int, float}, {bool}], strict=True):
            assert value is None or type(value) in kinds
            kinds_read.add(type(value))
    assert {str, int, bool, type(None)} <= kinds_read


def test_an_answer_over_the_limit_is_cut_and_says_so(fill):
    script = {'{"a": "': 'xxxxxxxxxx"', '{"b": "': 'yyyyyyyyyy"'}
    assert fill('{"a": "", "b": ""}', script, max_tokens=20) == ('{"a": "xxxxxxxxxx", ', True)


def test_a_field_that_is_mostly_null_is_warned_of(fill, caplog):
    fill('{"a": "", "b": 0}', {'{"a": "': 'x"', '{"b":': "no"}, rows=40)
    (warning,) = [record.getMessage() for record in caplog.records if "null" in record.getMessage()]
    assert '"b" no number in 16 of 16' in warning


@pytest.mark.parametrize(
    "text", ["", "total,date", "{}", "[1]", '{"a": []}', '{"a": {"b": 1}}', '{"a": null}', '{"\\ud800": 1}']
)
def test_a_template_is_a_flat_object(text):
    with pytest.raises(UserError, match="--json-template must be"):
        parse_template(text)


def test_each_field_goes_on_from_its_opening_as_transformers_does(tiny_model, family, rows):
    from megatron_opdv.rollout.embedded.engine import load_engine
    from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs

    source = find_model(tiny_model(family))
    prompts = load_prompt_builder(source.folder)
    prompt = prompts.build(original_view(Sample(open_rows(rows)[0])))
    engine = load_engine(source, bf16=False)
    drawn = []

    class Listening(Engine):
        def generate(self, requests, sampling):
            rollouts = engine.generate(requests, sampling)
            drawn.extend(list(response.token_ids) for (response,) in rollouts)
            return rollouts

    filler = TemplateFiller(Listening(), {"a": "text", "n": "number"}, prompts, source.end_ids)
    filler.generate([Request(prompt, seed=0, row=0)], Sampling(1, max_tokens=12, temperature=0))

    plain = load_plain_model(source)
    for opening, token_ids in zip(['{"a": "', '{"n":'], drawn, strict=True):
        opened_ids = torch.cat([prompt.token_ids, torch.tensor(prompts.encode(opening))])
        inputs = model_inputs(plain, Prompt(prompt.view, opened_ids, prompt.pixels))
        expected = plain.generate(
            **inputs, do_sample=False, max_new_tokens=5, suppress_tokens=source.banned_ids
        )
        assert token_ids == expected[0, len(opened_ids) :].tolist()
