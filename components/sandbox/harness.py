"""The two ends of a run of unit tests, each in its own sandbox. The verdict is the exit status of the tests' end."""

import builtins
import json
import os
import sys
import types

from pawl.components.sandbox.bridge import Bridge, is_from_other_side

PASSED, FAILED, BROKEN = 40, 41, 42  # Statuses that Python does not give by accident.


def offer_solution(descriptor: int) -> None:
    """Run the solution from standard input, and serve the tests' calls of it."""
    bridge, module = Bridge(descriptor, is_guarded=False), types.ModuleType("solution")
    sys.modules[module.__name__] = module
    exec(compile(sys.stdin.read(), "solution", "exec"), vars(module))
    wanted = bridge.serve()
    assert isinstance(wanted, list)
    bridge.send_value({name: value for name, value in vars(module).items() if name in wanted})
    bridge.serve()


def run_tests(descriptor: int) -> None:
    """Run the tests and exit with their verdict. Standard input holds the fields of `UnitTests` as JSON."""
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
    namespace = vars(module)
    exec(prelude, namespace)
    # A solution may not stand in for what the tests judge with: `sorted`, `math`, or a helper of the prompt.
    wanted = [name for name in names if name in entry_names or not (name in namespace or hasattr(builtins, name))]
    for name in entry_names:
        namespace.pop(name, None)
    bridge.send_value(wanted)
    offered = bridge.serve()
    assert isinstance(offered, dict)
    for name in wanted:
        if name in sys.stdlib_module_names and name not in entry_names and f"{name}." in code:
            namespace[name] = __import__(name)
        elif name in offered:
            namespace[name] = offered[name]
    exec(compile(code, "tests", "exec"), namespace)
    _run_defined_tests(namespace)


def _run_defined_tests(namespace: dict) -> None:
    """Run tests in the styles of pytest and unittest, which would otherwise pass by never running."""
    unittest = sys.modules.get("unittest")
    for name, value in list(namespace.items()):
        if isinstance(value, types.FunctionType) and name.startswith("test") and not value.__code__.co_argcount:
            value()
        elif isinstance(value, type) and unittest and issubclass(value, unittest.TestCase):
            result = unittest.TestResult()
            unittest.defaultTestLoader.loadTestsFromTestCase(value).run(result)
            assert result.wasSuccessful()
        elif isinstance(value, type) and name.startswith("Test"):
            for method in (method for method in dir(value) if method.startswith("test")):
                getattr(value(), method)()
