"""The hash, the source and the copy of a callable that is given from Python."""

import linecache
import os
import subprocess
import sys
import textwrap
import typing
import uuid

import pytest

from pawl.components.core import callables
from pawl.components.core.capture import fingerprint
from pawl.components.core.user_code import load_function
from pawl.components.errors import InputError

KEY = "sk-" + "a1" * 20


def cell(code, namespace=None):
    """Run code as a notebook does: under a new file name, with its text only in `linecache`."""
    name, code, namespace = f"<cell-{uuid.uuid4()}>", textwrap.dedent(code), namespace or {"__name__": "__main__"}
    linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
    exec(compile(code, name, "exec"), namespace)
    return namespace


def reference(code, namespace=None):
    return callables.register([cell(code, namespace)["f"]], "key")[0]


def copy_of(name):
    return load_function(name, "test")


@pytest.mark.parametrize(
    "code",
    [
        "f = lambda x: x + VALUE",
        "def f(x, y=VALUE): return x + y",
        "def f(x, *, y=VALUE): return x + y",
        "def f(x): return dict(kVALUE=x)",
        "def f(x):\n    'VALUE'",
        "N = VALUE\ndef f(x): return [N for _ in x]",
        "def g(x): return x and g(x - VALUE)\ndef f(x): return g(x)",
        "def make(n): return lambda x: x + n\nf = make(VALUE)",
        "import functools\nf = functools.partial(lambda x, n: x + n, n=VALUE)",
        "import functools\n@functools.cache\ndef g(): return VALUE\nf = lambda x: g()",
        "import contextlib\n@contextlib.contextmanager\ndef g(): yield VALUE\nf = lambda x: g()",
        "class A:\n    def __init__(self): self.n = VALUE\n    def f(self, x): return self.n\nf = A().f",
        "class A:\n    n = VALUE\nclass B(A):\n    def __call__(self, x): return self.n\nf = B()",
        "class A:\n    @property\n    def n(self): return VALUE\n    def __call__(self, x): return self.n\nf = A()",
        "import re\nR = re.compile('VALUE')\nasync def f(x): return R.match(x)",
        "import numpy\nT = {'a': numpy.array([VALUE])}\nf = lambda x: T['a']",
        "import torch\nT = torch.tensor([VALUE], dtype=torch.bfloat16)\nf = lambda x: T",
        "import collections\nC = collections.Counter(a=VALUE)\nf = lambda x: C[x]",
        "import enum\nclass E(enum.Enum):\n    A = VALUE\nf = lambda x: E.A.value",
        "n = VALUE\ndef f(x):\n    global n\n    n += 1\n    return n",
        "log = [VALUE]\ndef g(): return len(log)\ndef f(x):\n    log.append(x)\n    return g()",
    ],
)
def test_the_hash_follows_what_the_code_does_and_not_where_it_is(code):
    first = reference(code.replace("VALUE", "1"))
    assert reference("\n\n# Moved.\nunused = 5\n" + code.replace("VALUE", "1")) == first
    assert reference(code.replace("VALUE", "2")) != first


def test_an_import_in_another_cell_leaves_the_hash():
    code = "def f(x):\n    return re.search('a', x) if x else 0"
    assert reference(f"import re\n{code}") == reference(code, cell("import re"))


def test_the_hash_is_the_same_in_other_processes_with_other_hash_seeds():
    script = """
        import dataclasses, threading, typing
        from random import choice
        from pawl.components.core.callables import register
        WORDS = set("abcdefgh")
        WEIGHTS, LOCK = {word: 1 for word in WORDS}, threading.Lock()
        @dataclasses.dataclass
        class Reward:
            words: frozenset = frozenset(WORDS)
            def __call__(self, x: typing.Optional[str]) -> float | None:
                with LOCK:
                    return x in {"p", "q", "r", "s"} or x in self.words and WEIGHTS[choice(x)]
        print(register([Reward()], "key"))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": x}) for x in "12")
    assert first == second
    assert b":Reward" in first


@pytest.mark.parametrize(
    "code",
    [
        "def make():\n    n = 0\n    def f(x):\n        nonlocal n\n        n += 1\n    return f\nf = make()",
        "seen, counts = [], {'n': 0}\ndef f(x):\n    seen.append(x)\n    counts['n'] += 1",
        "def f(x):\n    f.calls += 1\nf.calls = 0",
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n    n: int = 0\n"
        "    def __call__(self, x):\n        self.n += 1\nf = A()",
    ],
)
def test_trying_a_function_that_counts_its_calls_leaves_its_hash(code):
    namespace = cell(code)
    assert reference("", namespace) == reference("f(1)", namespace)


def test_a_copy_has_the_values_from_when_it_was_named():
    namespace = cell("""
        import functools, sys, threading
        from sys import stdout
        LOCK, BASE = threading.Lock(), [10]
        @functools.lru_cache(maxsize=2)
        def total(n): return n + total(n - 1) if n else BASE[0]
        def f(n):
            with LOCK:
                return total(n), stdout is sys.stdout
    """)
    name = reference("", namespace)
    namespace["BASE"][0] = 0
    assert copy_of(name)(3) == (16, True)


def test_each_copy_is_new_and_leaves_the_originals_alone():
    namespace = cell("""
        import dataclasses, enum
        class Kind(enum.Enum):
            ONE = 1
        @dataclasses.dataclass
        class Counter:
            n: int = 0
            def __call__(self):
                self.n += self.step * Kind.ONE.value
                return self.n
        Counter.step, f = 1, Counter()
    """)
    first = reference("", namespace)
    copies = [copy_of(first), copy_of(reference("Counter.step = 10", namespace)), copy_of(first)]
    assert [copy() for copy in copies] == [1, 10, 1]
    assert namespace["f"]() == 10


def test_type_hints_that_are_text_are_hashed_and_can_be_read_in_a_copy():
    code = "from __future__ import annotations\nimport typing\nUnit = typing.Literal['{}']\ndef f(x: Unit): pass"
    assert typing.get_type_hints(copy_of(reference(code.format("m")))) == {"x": typing.Literal["m"]}
    assert reference(code.format("m")) != reference(code.format("km"))


def test_a_tokenizer_is_copied_and_keeps_its_hash_when_it_is_used(toy):
    code = f"""
        import transformers
        tokenizer = transformers.AutoTokenizer.from_pretrained({toy["model"]["name"]!r})
        def f(text): return tokenizer(text).input_ids
    """
    name = reference("", namespace := cell(code))
    assert copy_of(name)("a 1") == namespace["f"]("a 1")
    assert reference("", namespace) == reference(code) == name


def test_the_users_own_modules_are_hashed_and_sent_by_content(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names, lazy = [], []
    for number in (1, 22):
        (tmp_path / "own_helper.py").write_text(f"N = {number}\ndef g(): return N")
        names.append(reference("import own_helper\nfrom own_helper import g\nf = lambda: own_helper.g() + g()"))
        lazy.append(reference("def f():\n    import own_helper"))
        del sys.modules["own_helper"]
    (tmp_path / "own_helper.py").unlink()
    assert [copy_of(name)() for name in names] == [2, 44]
    assert lazy[0] != lazy[1]


def test_the_source_has_the_helpers_and_no_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse-battery")
    code = f"""
        import os
        KEY, NOTE, SCALE = os.environ["JUDGE_API_KEY"], "private words", 2.5
        def helper(x):
            return x == "{KEY}"
        other, f = lambda x: "unrelated", lambda x: SCALE * helper(x + KEY + NOTE)
    """
    text = callables.source_text(name := reference(code))
    assert "lambda x: SCALE * helper(x + KEY + NOTE)" in text
    assert "def helper(x):" in text
    assert "# SCALE = 2.5" in text
    assert not any(word in text for word in (KEY, "horse", "private words", "unrelated"))
    compile(text, "source", "exec")
    monkeypatch.setenv("JUDGE_API_KEY", "another-long-password")
    assert reference(code) == name


def test_what_cannot_be_copied_is_named():
    code = "import types\nA = types.SimpleNamespace(rest=iter(x for x in ()))\ndef g(): return A\nf = lambda: g()"
    with pytest.raises(InputError, match=r"key: it uses g -> A -> rest, a generator, which cannot be copied.*file.py"):
        reference(code)


def test_a_value_that_is_too_large_is_named(monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="it uses TABLE, which makes it larger than the 1 MiB"):
        reference("import numpy\nTABLE = numpy.zeros(2**18)\nf = lambda: TABLE")
