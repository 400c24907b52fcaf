"""The two ends of a run of unit tests, each in its own sandbox. The verdict is the exit status of the tests' end."""

import builtins
import json
import os
import sys
import types

from pawl.components.environments.bridge import Bridge, is_from_other_side

PASSED, FAILED, BROKEN = 40, 41, 42  # Statuses that Python does not give by accident.


def offer_solution(descriptor: int) -> None:
    """Reads its code from standard input."""
    bridge, module = Bridge(descriptor, is_guarded=False), types.ModuleType("solution")
    sys.modules[module.__name__] = module
    exec(compile(sys.stdin.read(), "solution", "exec"), vars(module))
    wanted = bridge.serve()
    assert isinstance(wanted, list)
    bridge.tell({name: value for name, value in vars(module).items() if name in wanted})
    bridge.serve()


def run_tests(descriptor: int) -> None:
    """Reads the fields of `UnitTests` from standard input."""
    job, status = json.load(sys.stdin), PASSED
    try:
        _run(Bridge(descriptor, is_guarded=True), job["prelude"], job["code"], job["names"], job["entry_names"])
    except BaseException as error:
        is_missing_package = isinstance(error, ModuleNotFoundError) and not is_from_other_side(error)
        status = BROKEN if is_missing_package else FAILED
        print(f"\n{type(error).__name__}: {error}" if is_missing_package else "", file=sys.stderr, flush=True)
    os._exit(status)


def _run(bridge: Bridge, prelude: str, code: str, names: list[str], entry_names: list[str]) -> None:
    module = sys.modules["solution"] = types.ModuleType("solution")  # Some tests import from it.
    space = vars(module)
    exec(prelude, space)
    # A solution may not stand in for what the tests judge with: `sorted`, `math`, or a helper of the prompt.
    wanted = [name for name in names if name in entry_names or not (name in space or hasattr(builtins, name))]
    for name in entry_names:
        space.pop(name, None)
    bridge.tell(wanted)
    offered = bridge.serve()
    assert isinstance(offered, dict)
    for name in wanted:
        if name in sys.stdlib_module_names and name not in entry_names and f"{name}." in code:
            space[name] = __import__(name)
        elif name in offered:
            space[name] = offered[name]
    exec(compile(code, "tests", "exec"), space)
    _run_defined_tests(space)


def _run_defined_tests(space: dict) -> None:
    """Those in the styles of pytest and unittest, which would otherwise pass by never running."""
    unittest = sys.modules.get("unittest")
    for name, value in list(space.items()):
        if isinstance(value, types.FunctionType) and name.startswith("test") and not value.__code__.co_argcount:
            value()
        elif isinstance(value, type) and unittest and issubclass(value, unittest.TestCase):
            result = unittest.TestResult()
            unittest.defaultTestLoader.loadTestsFromTestCase(value).run(result)
            assert result.wasSuccessful()
        elif isinstance(value, type) and name.startswith("Test"):
            for method in (method for method in dir(value) if method.startswith("test")):
                getattr(value(), method)()
