"""Generated one-step word problems. No sum in the validation split occurs in the training split, in any wording."""

import random

from pawl.components.records import Row

NAME = "word-problems"
SPLITS = {"train": 2048, "validation": 128}
SUBSETS = ("solutions", "pairs", "labelled")

_PEOPLE = ("A farmer", "A baker", "A teacher", "A sailor", "A painter", "A gardener", "A student", "A trader")
_THINGS = ("apples", "books", "coins", "eggs", "pencils", "shells", "stamps", "stones", "tickets", "marbles")
_WORDINGS = {
    "+": (
        "{who} has {a} {things} and buys {b} more. How many {things} are there now?",
        "{who} finds {a} {things} on Monday and {b} on Tuesday. How many {things} is that in total?",
        "{who} puts {a} {things} in one box and {b} in another. How many {things} are there altogether?",
    ),
    "-": (
        "{who} has {a} {things} and gives away {b}. How many {things} are left?",
        "{who} has {a} {things} and sells {b} of them. How many {things} remain?",
        "{who} starts with {a} {things} and loses {b}. How many {things} are left?",
    ),
}
_LARGEST = 20


def generate(split: str, subset: str | None = None) -> list[Row]:
    """Return questions with a bare answer, a worked one (`solutions`), a right and a wrong one (`pairs`), or either."""
    # No answer is a number of the question, so repeating the question earns nothing.
    pairs = [(high, low) for high in range(3, _LARGEST + 1) for low in range(2, high) if high != 2 * low]
    random.Random(0).shuffle(pairs)
    cut = len(pairs) // 5
    pairs = pairs[:cut] if split == "validation" else pairs[cut:]

    chooser = random.Random(split)
    rows: dict[str, Row] = {}
    while len(rows) < SPLITS[split]:
        (a, b), sign = chooser.choice(pairs), chooser.choice("+-")
        wording, who, things = (chooser.choice(options) for options in (_WORDINGS[sign], _PEOPLE, _THINGS))
        question = wording.format(who=who, things=things, a=a, b=b)
        right, wrong, other = (a + b, a - b, "-") if sign == "+" else (a - b, a + b, "+")
        chosen, rejected = f"{a} {sign} {b} = {right} {things}.", f"{a} {other} {b} = {wrong} {things}."
        is_right = len(rows) % 2 == 0
        shapes: dict[str | None, Row] = {
            None: {"question": question, "answer": str(right)},
            "solutions": {"prompt": question, "completion": chosen},
            "pairs": {"prompt": question, "chosen": chosen, "rejected": rejected},
            "labelled": {"prompt": question, "completion": chosen if is_right else rejected, "label": is_right},
        }
        rows[question] = shapes[subset]
    return list(rows.values())
