"""The child side of `IsolatedReward`: it loads the reward, then grades until the parent kills it."""

import contextlib
import sys
from multiprocessing.connection import Connection

from pawl.components.core.user_code import described
from pawl.components.rewards.functions.results import raised


def serve(connection: Connection) -> None:
    recipe, settings = connection.recv()
    try:
        reward = settings.build(recipe)
    except Exception as error:
        connection.send(described(error, "rewards"))
        return
    connection.send({"batched": reward.batched, "code_digest": reward.code_digest, "bindings": list(reward.bindings)})
    while True:
        attempts = connection.recv()
        try:
            grades = reward.grade(attempts)
        except (Exception, SystemExit) as error:
            grades = [raised(error, "rewards")] * len(attempts)
        sys.stdout.flush()
        connection.send(grades)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
