"""The agent of the shipped `agent` recipe. It knows nothing of Pawl, and runs as it is against any OpenAI server."""

import re
from typing import Any

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam


def run(row: dict[str, Any]) -> float:
    """Ask the model the row's question. A right answer earns 1 at the first try, and 0.5 at the second."""
    client = OpenAI()
    messages: list[ChatCompletionMessageParam] = [
        {"role": "system", "content": "Answer in one short sentence."},
        {"role": "user", "content": row["question"]},
    ]
    for reward in (1.0, 0.5):
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
        if re.findall(r"-?\d+", reply)[-1:] == [row["answer"]]:
            return reward
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Wrong. Try again."}]
    return 0.0
