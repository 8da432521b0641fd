import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.evaluation import is_correct
from megatron_opdv.scoring.answers import exact_match, grade_any, same_answer
from megatron_opdv.scoring.options import list_options

pytestmark = pytest.mark.fast

DIGIT = "<image>\nWhat digit is inside the red box? Answer with the digit only."
SIGN = "<image>\nWhat is on the sign?"
BOX = "<image>\nWhat is inside the red box? Answer with a word or a short phrase."
CHOICE = "<image>\nWhat colour is the car?\nA. red\nB. blue\nAnswer with the letter."


@pytest.mark.parametrize(
    ("problem", "answer", "right", "wrong"),
    [
        (
            DIGIT,
            "7",
            [
                "7",
                " 7.",
                "**7**",
                "The digit is 7.",
                "seven",
                "The one in the box is 7",
                "7.0",
                "I see 3. Answer: 7",
            ],
            [
                "",
                "17",
                "7.5",
                "-7",
                "7 or 1",
                "7, 1",
                "1 2 7",
                "seven or eight",
                "7 or one",
                "It is not 7.",
                "77",
            ],
        ),
        (DIGIT, "0", ["0", "0.", "0.0", "The digit is zero."], ["10", "O", "No digit."]),
        ("What is in row 2?", "5", ["Row 2 holds a 5."], ["2", "2 or 5"]),
        ("Is it 3 or 4?", "4", ["It is 4."], ["It is 3 or 4.", "3 4"]),
        ("How much?", "1,200", ["1200", "It costs $1,200.00."], ["1.200", "200", "120"]),
        ("Which number?", "007", ["007"], ["7"]),
        (
            SIGN,
            "STOP",
            ["stop", 'The sign says "STOP".', "<answer>Stop</answer>", "It is red.\nAnswer: STOP"],
            [
                "STOP or YIELD",
                "STOP, YIELD",
                "It is not STOP",
                "stopping",
                "It says STOP. It says GO.",
                "bus stop",
            ],
        ),
        (
            "Is the car red or blue?",
            "red",
            ["The car is red.", "A red car."],
            ["red blue", "red or blue", "dark red"],
        ),
        ("What is it?", "a fire truck", ["Fire truck.", "It's a fire-truck"], ["truck"]),
        ("Is there a dog?", "Yes", ["yes.", "Yes, on the grass."], ["No", "Yes and no", "I cannot say yes"]),
        ("这辆车是什么颜色？", "红色", ["红色。", "这辆车是红色的。"], ["红色或蓝色", "不是红色", "粉红色"]),
        ("图中有几个人？", "3", ["图中有3个人。", "三"], ["3或4", "13", "十三"]),
        ("Which sign?", "→", ["→"], ["←", ""]),
        *(
            (
                problem,
                "ace",
                [
                    "The red box is the ace of hearts.",
                    "The card in the red box is the Ace of Spades.",
                    "The red box contains an ace.",
                    "There is an ace of clubs in the red box.",
                    "Ace of hearts.",
                ],
                [
                    "The red box is the king of hearts.",
                    "The red box is not the ace of hearts.",
                    "It is the ace of hearts or the king.",
                    "It is the ace of hearts and the king of spades.",
                    "The ace of hearts, the king of clubs",
                    "It is the king on top of the ace.",
                    "The ace is under the king.",
                    "Is it the ace of hearts?",
                    "It could be an ace of hearts.",
                    "It is an ace of hearts. It is a king.",
                    "It is a face card.",
                    "ace king queen",
                ],
            )
            for problem in (BOX, "")
        ),
        ("", "ace of hearts", ["The red box is the ace of hearts."], ["It is the ace of spades."]),
        (BOX, "red", ["The card is red."], ["The red box is the ace of hearts."]),
        (SIGN, "Bank", ["The sign is a bank."], ["Bank of America", "It is the Bank of America."]),
        ("What does it say?", "end", ["It says end."], ["end of road"]),
        ("Is it red or blue?", "red", ["It is red with stripes."], ["It is red with blue."]),
        ("", "555 -010 -0199", ["555-010-0199", "The fax is 555 - 010 - 0199."], ["555-010-0198"]),
        ("", "555-010-0199", ["555 -010 -0199", "555–010–0199", "555 010 0199"], ["555 -010"]),
        ("", "B -12", ["b-12"], ["B-13"]),
        ("", "3 -5", ["3, -5"], ["3 5"]),
        ("", "5", ["Total - 5"], ["-5", "–5", "It is -5."]),
        (CHOICE, "B", ["B", "Answer: B", "It is blue."], ["A", "A or B", "Because"]),
        (CHOICE, "blue", ["(B)"], ["(A)"]),
    ],
)
def test_is_correct(problem, answer, right, wrong):
    assert [r for r in right if not is_correct(r, answer, problem)] == []
    assert [r for r in wrong if is_correct(r, answer, problem)] == []


def test_the_problem_may_be_left_out_and_the_answer_may_be_a_number():
    assert is_correct("It is 7.", 7) and not is_correct("It is 7.", 1)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(
        st.sampled_from(["ace", "king", "the", "is", "of", "with", "in", "red", "box", "an"]), max_size=8
    ).map(" ".join)
)
def test_no_sentence_is_right_for_two_answers(response):
    assert not (is_correct(response, "ace", BOX) and is_correct(response, "king", BOX))


def test_exact_match_tells_format_from_content():
    assert exact_match(" 7.", "7") and exact_match("Stop!", "STOP") and exact_match("(a)", "A")
    assert not exact_match("The digit is 7.", "7") and not exact_match("", "")


@pytest.mark.parametrize(
    "problem",
    [
        "Colour?\nA. red\nB. blue\nAnswer with the letter.",
        "Colour? (A) red (B) blue",
        "Colour? Options: A) red, B) blue",
        "颜色？\r\n（Ａ）red\r\n（Ｂ）blue",
        "Q: Look at plan A. Which colour?\nA: red\nB: blue",
    ],
)
def test_finds_the_options(problem):
    assert list_options(problem) == {"A": "red", "B": "blue"}


@pytest.mark.parametrize(
    "problem", [DIGIT, "Q: What is it?\nA:", "Is it from the U.S.A. or B.C.?", "Pick A. or B."]
)
def test_finds_no_options_in_an_open_question(problem):
    assert list_options(problem) == {}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text().filter(str.strip), st.text(), st.text())
def test_the_answer_itself_is_right_and_nothing_raises(answer, response, problem):
    assert is_correct(answer, answer, problem)
    assert is_correct(response, answer, problem) in (True, False)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 99), min_size=2, max_size=5, unique=True),
    st.sampled_from([" ", ", ", " or ", "\n"]),
)
def test_listing_candidates_earns_no_reward(numbers, separator):
    response = separator.join(map(str, numbers))
    assert not any(is_correct(response, str(number), DIGIT) for number in numbers)


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("€100", "$100", False),
        ("It costs 100 euros.", "$100", False),
        ("100%", "$100", False),
        ("(100)", "100", False),
        ("100", "(100)", False),
        ("$100", "-$100", False),
        ("$100", "100", True),
        ("100 dollars", "$100", True),
        ("The balance is (1,100).", "(1100)", True),
        ("-100", "(100)", True),
        ("The total (100) is at the top.", "100", True),
    ],
)
def test_currencies_and_bracketed_negatives(response, answer, right):
    assert is_correct(response, answer, "How much?") == right


def test_any_of_several_answers_is_right():
    responses = ["A lorry.", "truck", "van", "It is hard to make that out in this fog."]
    assert [grade_any(text, ["truck", "lorry"], SIGN, {}) for text in responses] == [True, True, False, None]


@pytest.mark.parametrize(
    ("problem", "first", "second", "same"),
    [
        (DIGIT, " 7.", "The digit is seven.", True),
        (DIGIT, "I see 3. Answer: 7", "It is round at the top. Answer: 7", True),
        (DIGIT, "7", "1", False),
        (DIGIT, "7", "", False),
        (DIGIT, "", " ", True),
        (CHOICE, "B", "The car is blue.", True),
        (CHOICE, "B", "The car is red.", False),
    ],
)
def test_whether_two_responses_agree(problem, first, second, same):
    assert same_answer(first, second, problem) is same_answer(second, first, problem) is same
