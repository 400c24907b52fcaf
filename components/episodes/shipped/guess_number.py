"""A puzzle of several turns: find a number from hints of "higher" and "lower"."""

import re

from pawl.components.episodes.base import Step
from pawl.components.errors import InputError
from pawl.components.records import Row
from pawl.components.rewards.reasoning import answer_part

_NUMBER = re.compile(r"(?<!\w)-?\d{1,18}(?!\d)")


class GuessNumber:
    """An episode for rows with `low`, `high` and `secret`. By default it allows just enough guesses for halving."""

    def __init__(self, row: Row, guesses: int | None = None) -> None:
        if any(type(row.get(name)) is not int for name in ("low", "high", "secret")):
            raise InputError('a row for guess_number needs whole numbers as "low", "high" and "secret"')
        self._low, self._high, self._secret = row["low"], row["high"], row["secret"]
        if not self._low <= self._secret <= self._high:
            raise InputError(f"the secret {self._secret} is not between {self._low} and {self._high}")
        if guesses is not None and (type(guesses) is not int or guesses < 1):
            raise InputError(f"environment.options.guesses must be a whole number from 1 up, not {guesses!r}")
        self._left = guesses or (self._high - self._low + 1).bit_length()

    def start(self) -> str:
        return f"Guess my number. You have {self._left} guesses. {self._question()}"

    def step(self, reply: str) -> Step:
        self._left -= 1
        numbers = _NUMBER.findall(answer_part(reply))
        guess = int(numbers[-1]) if numbers else None
        if guess == self._secret or not self._left:
            return Step(reward=float(guess == self._secret), done=True)
        if guess is None:
            return Step(f"That is not a number. {self._question()}")
        if guess < self._secret:
            self._low = max(self._low, guess + 1)
        else:
            self._high = min(self._high, guess - 1)
        return Step(f"{'Higher' if guess < self._secret else 'Lower'}. {self._question()}")

    def _question(self) -> str:
        return f"Say a number from {self._low} to {self._high}."
