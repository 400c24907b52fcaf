"""Generated rows for the shipped tools, puzzle and code grader. No held-out row occurs in the training split."""

import random
from collections.abc import Callable, Iterator
from itertools import product

from pawl.components.records import Row

_WORDINGS = {
    "*": ("What is {a} times {b}?", "Multiply {a} by {b}.", "A crate holds {a} nails. How many are in {b} crates?"),
    "+": ("What is {a} plus {b}?", "Add {a} and {b}.", "A shop has {a} nails and buys {b} more. How many has it now?"),
    "-": ("What is {a} minus {b}?", "Take {b} from {a}.", "A shop has {a} nails and sells {b}. How many are left?"),
}
_SELECTIONS: dict[str, Callable[[int, int], bool]] = {
    "greater than": lambda x, k: x > k,
    "less than": lambda x, k: x < k,
    "at least": lambda x, k: x >= k,
    "at most": lambda x, k: x <= k,
    "divisible by": lambda x, k: x % k == 0,
    "not divisible by": lambda x, k: x % k != 0,
}
_RESULTS: dict[str, Callable[[list[int]], object]] = {
    "the sum of the numbers": sum,
    "the count of the numbers": len,
    "a list of the numbers": list,
    "a sorted list of the numbers": sorted,
    "a list of the squares of the numbers": lambda xs: [x * x for x in xs],
}


def generate(name: str, split: str) -> list[Row]:
    rows = list(GENERATORS[name](random.Random(name)))
    random.Random(0).shuffle(rows)
    cut = min(128, len(rows) // 5)
    return rows[:cut] if split == "validation" else rows[cut:]


def _big_sums(chooser: random.Random) -> Iterator[Row]:
    """Yield sums whose numbers are too large for a small model to work out without a tool."""
    seen: set[tuple[int, int]] = set()
    while len(seen) < 2048 + 128:
        sign = chooser.choice("**+-")
        b, a = sorted(chooser.sample(range(123, 1000) if sign == "*" else range(12_345, 100_000), 2))
        if (a, b) not in seen:
            seen.add((a, b))
            answer = {"*": a * b, "+": a + b, "-": a - b}[sign]
            yield {"question": chooser.choice(_WORDINGS[sign]).format(a=a, b=b), "answer": str(answer)}


def _secret_numbers(chooser: random.Random) -> Iterator[Row]:
    for low, offset in product(range(1, 93), range(7)):
        yield {"low": low, "high": low + 6, "secret": low + offset}


def _list_functions(chooser: random.Random) -> Iterator[Row]:
    for (selection, keeps), (result, of), k in product(_SELECTIONS.items(), _RESULTS.items(), range(2, 14)):
        # Every list but the empty one has the numbers at the boundary, so that a near miss fails.
        lists = [[k + 1, k, k - 1, 2 * k, *chooser.sample(range(-9, 30), size)] for size in (0, 3, 6)]
        tests = [f"assert solve({xs}) == {of([x for x in xs if keeps(x, k)])}" for xs in (*lists, [])]
        prompt = f"Write a Python function solve(numbers) that returns {result} that are {selection} {k}."
        yield {"prompt": prompt, "test_list": tests}


GENERATORS = {"big-sums": _big_sums, "secret-numbers": _secret_numbers, "list-functions": _list_functions}
