import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.evaluation import extract_choice

pytestmark = pytest.mark.fast

COLOURS = {"A": "red", "B": "blue", "C": "green", "D": "dark blue"}
CHINESE = {"A": "红色", "B": "蓝色", "C": "绿色", "D": "深蓝色", "E": "图像中没有该物体"}

# "response => choice", where "-" is None, "B?" is B or left to the judge, and "|" is a line break.
ENGLISH_CASES = r"""
D => D
 b.  => B
(B) => B
[C] => C
**C** => C
B) blue => B
b) blue => B
C. green => C
A. red => A
A red => A
A: red => A
Answer: D => D
ANSWER: d => D
Answer:D => D
Answer - C => C
Answer|C => C
**Answer:** B => B
**Answer**: (B) blue => B
{"answer": "C", "why": "A is too warm"} => C?
The answer is A. => A
The answer is A because it is warm. => A
The answer is a green one. => C?
Answer: A blue car => B?
A blue car is parked there. => B?
A car is parked there. => -
The best answer is: C => C
The correct option is **(D)**. => D
The answer to the question is therefore B. => B?
Based on the image, the car is green, so the answer is option C. => C
Considering all of it, I choose B. => B
I think it's B. => B
I would say C => C?
Option C => C
B is correct. => B
B is the best answer, although A is close. => B?
\boxed{B} => B
$\boxed{\text{C}}$ => C
At first A, but \boxed{\textbf{(D)}} => D?
\boxed{green} => C
<answer>C</answer> => C
<answer> \boxed{A} </answer> => A
<answer>B => B
<|begin_of_box|>D<|end_of_box|> => D
B<|im_end|> => B
<think>The answer is A. No.</think>B => B
<think>The answer is A, or perhaps => -
green => C
Dark blue. => D
The car is dark blue. => D
The car is blue. => B
It is not red; it is green. => C?
The car is green rather than blue. => C?
It is red or blue. => -
The car is red and the bus is blue. => -
The bus is red, and the car beside it is darker. So the car is green. => C?
It is a hundred. => -
It is blue-green. => -
Option A is wrong. Option B is incorrect. Option C fits. => C?
A is wrong, B is right. => B?
It's not A, it's B. => B?
Not A, B. => B?
It is not A, B or C, so D. => D?
The answer is not A. => -
The answer is not A but C. => C?
The answer is B, not A. => B
The answer is B, A is wrong. => B
The answer is B. A is too warm. => B?
The answer is B. A closer look shows it. => B?
The answer is A. Wait, I misread. The answer is C. => C
The answer is C. If it were warm, the answer would be A. => C?
One might think the answer is A, but the answer is D. => D?
Is it A? No. It is C. => C?
(A) red does not fit. (B) blue is too light. Final answer: D => D
Let's check each answer:|A. red - no|B. blue - no|C. green - it fits|Therefore, C. => C?
A. red: incorrect|B. blue: correct|C. green: incorrect => B?
A. red|B. blue|C. green|D. dark blue => -
A. red B. blue C. green D. dark blue => -
A. red|B. blue|C. green|D. dark blue|**B** => B?
B|Option A would be warmer. => B?
B. blue. Option A would be warmer. => B?
(A) is close and (C) is close.|**C** => C?
C. The bus is red but the car is not. => C?
Option A says red, option B says blue. It is green, which is option C. => C?
A is red, B is blue, C is green. The car matches C. => C?
Red corresponds to A, and blue corresponds to B. => -
I first thought A, but actually B. => B?
Initially I thought (A), but on closer inspection it is (C). => C?
While A seems plausible, the image supports D. => D?
Between A and B, B is more likely. => B?
Answer: B. Answer choice A is a distractor. => B?
The answer is C. Some may choose A. => C?
A|Wait, actually B => B?
C is the only option that matches; A and B differ. => C?
If you look closely, the answer is B. => B?
It might be B. => B?
It might be A, and it might be B. => -
Answer: A Explanation: it is warm => A?
\boxed{A} or \boxed{B} => -
A or B => -
A, B => -
A B C D => -
A|B|C|D => -
ABCD => -
The answer is A or B. => -
The answer is (A) or (C). => -
Answer: B and C => -
Both A and B are correct. => -
Answer: E => -
Answer: => -
Because => -
Definitely cannot tell. => -
I cannot tell whether it is red. => -
None of the above. => -
It stands at gate B. => -
It is 20 °C outside. => -
The U.S.A. flag, e.g. on a T-shirt. => -
"""
CHINESE_CASES = """
答案：B => B
答案是C。 => C
答案为（Ｄ） => D
【答案】A => A
正确答案是 **B** => B
最佳答案为：E => E
正确的选项是C => C
我选A => A
故选D。 => D
应该选择选项B => B?
B选项正确 => B?
C、绿色 => C
A。 => A
蓝色 => B
这辆车是深蓝色的。 => D
图像中没有该物体 => E
不是红色，而是绿色。 => C
A不对，B错误，所以是C。 => C?
排除A和B，答案是D => D
不选A，选B => B
选项A是红色，选项B是蓝色。综上，选B。 => B
答案不是A => -
答案是A或B => -
可能是红色或者蓝色 => -
无法确定。 => -
它含有维生素C。 => -
"""


def allowed(expected):
    """Return the results that pass. "B?" allows B, or that the response is unread."""
    if expected and expected.endswith("?"):
        return {expected[:-1], None}
    return {expected}


def cases(table, options):
    """Turn lines of "response => key" into parameters. "|" is a line break, and "-" is no choice."""
    parameters = []
    for line in table.strip().splitlines():
        response, key = line.rsplit(" => ", 1)
        if "<|" not in response:
            response = response.replace("|", "\n")
        expected = None if key == "-" else key
        parameters.append(pytest.param(response, options, expected, id=ascii(response)))
    return parameters


@pytest.mark.parametrize(
    ("response", "options", "expected"),
    [
        *cases(ENGLISH_CASES, COLOURS),
        *cases(CHINESE_CASES, CHINESE),
        ("", COLOURS, None),
        ("A", {}, None),
        ("There are 12 cars.", {"A": "1", "B": "2", "C": "12"}, "C?"),
        ("It costs 2.5.", {"A": "2", "B": "5"}, None),
        ("It is vitamin A.", {"A": "vitamin C", "B": "vitamin A"}, "B"),
        ("A dog", {"A": "A cat", "B": "A dog"}, "B"),
        ("I can see a dog there.", {"A": "A cat", "B": "A dog", "I": "A fox"}, "B?"),
        ("B", {"A": "B", "B": "C"}, "B"),
        ("X", {"A": "X", "B": "Y"}, "A"),
        ("red", {"A": "red", "B": "red"}, None),
        ("It is red.", {"A": "red", "B": "red"}, None),
        ("Yes, it is.", {"A": "No", "B": "Yes"}, "B?"),
        ("It is red and white.", {"A": "red", "B": "white", "C": "red and white"}, "C"),
        ("The cup is on the left.", {"A": "The cup is on the right.", "B": "The cup is on the left."}, "B"),
    ],
)
def test_reads_the_choice(response, options, expected):
    assert extract_choice(response, options) in allowed(expected)


PIECES = st.sampled_from(
    [*"ABCDab().,*\n 答案是", "Answer: ", "not ", " or ", "red", "\\boxed{", "}", "<answer>"]
)
NOISE = st.lists(PIECES, max_size=30).map("".join) | st.text()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(NOISE, st.dictionaries(st.text(max_size=2), st.text(max_size=6), max_size=4) | st.just(COLOURS))
def test_any_text_gives_a_key_or_none(response, options):
    assert extract_choice(response, options) in {None, *options}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(PIECES.filter(lambda p: p != "<answer>" and "box" not in p), max_size=30),
    st.sampled_from("ABCD"),
)
def test_a_final_answer_outweighs_whatever_came_before(reasoning, key):
    assert extract_choice("".join(reasoning) + f"\nFinal answer: {key}", COLOURS) == key


# Model-written and model-labelled.
KINDS = [json.loads(line) for line in Path(__file__).with_name("scorer.jsonl").read_text().splitlines()]
ANGLES = {"A": "30°", "B": "45°", "C": "60°"}
PANELS = {"A": "(c)", "B": "(a)", "C": "(b)"}


@pytest.mark.parametrize(
    ("response", "options", "expected"),
    [
        *(
            pytest.param(each["response"], each["options"], each["expected"], id=each["kind"])
            for each in KINDS
        ),
        ("So \\( \\angle A = \\boxed{45^\\circ} \\).", ANGLES, "B"),
        ("\\boxed{B}\nThat is the answer, as A is too small.", ANGLES, "B?"),
        ("In triangle ABC, point B is the apex, and C = 20°.", ANGLES, None),
        ("It is point B.", {"A": "Point A", "B": "Point B"}, "B"),
        ("One is 30°, but I get 80°, which does not match any option.", ANGLES, None),
        ("If it were warm, the answer would be A.", COLOURS, None),
        ("The first car is (A). The second is (B).", COLOURS, None),
        ("The answer is B. B does not fit, though. So C.", COLOURS, "C?"),
        ("The answer is B. No, B is wrong.", COLOURS, None),
        ("No, it is not.", {"A": "yes", "B": "no"}, "B?"),
        ("(a)", PANELS, "B"),
        ("The answer is (b).", PANELS, "C"),
        ("(A)", PANELS, "A"),
    ],
)
def test_working_around_the_answer_does_not_mislead(response, options, expected):
    assert extract_choice(response, options) in allowed(expected)


def labelled_responses():
    """Yield each response of responses.txt with its options and its label."""
    options = {}
    for line in Path(__file__).with_name("responses.txt").read_text(encoding="utf-8").splitlines():
        if " => " in line and not line.startswith("# "):
            response, label = line.rsplit(" => ", 1)
            yield response.replace("¶", "\n"), options, None if label == "-" else label
        elif line.startswith("{"):
            options = json.loads(line)


def test_the_labelled_responses_give_the_counts_in_the_docs():
    read = [(text, extract_choice(text, options), label) for text, options, label in labelled_responses()]
    wrong = [text for text, choice, label in read if choice not in (None, label)]
    unread = [text for text, choice, label in read if label and not choice]
    assert wrong == [  # each has the form of a choice, and only its meaning says otherwise
        "For part one, the answer is 20 km/h.",
        "The speeds are listed for cars\nA",
        "The answer is A, according to the caption, which is unreliable.",
        "The answer is D. I retract this.",
    ]
    assert (len(read), len(unread)) == (339, 29)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.integers(2, 99), min_size=5, max_size=5, unique=True),
    st.sampled_from(["The base is {}.", "So x = {},", "We get \\boxed{{{}}}.", "Answer: {}\n", "{}\n"]),
    st.sampled_from([" The area is {}.", " which makes {}", "\nThus \\boxed{{{}}}", " Now multiply by"]),
)
def test_an_options_value_in_the_working_is_no_choice(numbers, step, conclusion):
    options = dict(zip("ABCD", map(str, numbers), strict=False))
    assert extract_choice(step.format(numbers[1]) + conclusion.format(numbers[4]), options) is None
