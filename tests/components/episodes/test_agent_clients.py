"""An agent's clients reach the policy wherever they are made. A server on loopback stands for provider and proxy."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from pawl.components.episodes.identity import episode_code
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from tests.tool_model import staged

AGENT = {"type": "agent", "function": "OWN:run"}
KEY = "the-users-real-key"
ROWS = [{"prompt": letter} for letter in "abc"]


@pytest.fixture
def provider(monkeypatch):
    """The user's variables lead to it. It keeps the key of each request in `keys`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.keys.append(self.headers["authorization"])
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"text": "provider"}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in {"BASE_URL": server.url, "API_BASE": server.url, "API_KEY": KEY}.items():
            monkeypatch.setenv(f"OPENAI_{name}", value)
        yield server
        server.shutdown()


def test_clients_made_at_import_reach_their_own_episode_and_never_the_provider(
    playing, provider, tmp_path, monkeypatch
):
    monkeypatch.setenv("http_proxy", provider.url)
    monkeypatch.setenv("no_proxy", "")
    variables = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": KEY, "no_proxy": "corp", "OTHER": "kept"}
    (tmp_path / ".env").write_text("\n".join(f"{name}={value}" for name, value in variables.items()))
    (tmp_path / "clients.py").write_text("import openai\nimported = openai.OpenAI()")
    code = f"""
        import asyncio, multiprocessing, os, dotenv, httpx, openai
        dotenv.load_dotenv("{tmp_path}/.env", override=True)
        from clients import imported
        plain, concurrent = openai.OpenAI(), openai.AsyncOpenAI()
        by_other_name = httpx.Client(base_url=os.environ["OPENAI_API_BASE"])
        MODEL = plain.models.list().data[0].id

        def run(row):
            text = row["prompt"]
            helper = multiprocessing.get_context("fork").Process(
                target=lambda: imported.completions.create(model=MODEL, prompt=text + "0")
            )
            helper.start(), helper.join()
            for number, client in enumerate([plain, plain, imported, openai], 1):
                client.completions.create(model=MODEL, prompt=text + str(number))
            asyncio.run(concurrent.completions.create(model=MODEL, prompt=text + "5"))
            by_other_name.post("/completions", json={{"prompt": text + "6"}}).raise_for_status()
            assert "{KEY}" not in os.environ.values() and os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
            return os.environ["OTHER"] == "kept" and MODEL == plain.models.list().data[0].id
    """
    with staged(playing(code, AGENT, ROWS, max_new_tokens=1), "rollout.episodes.retries=0") as stage:
        samples = stage.play()
    assert [(x.grade.error, x.grade.reward) for x in samples] == [(None, 1)] * 6 and not provider.keys
    for letter, sample in zip("aabbcc", samples, strict=True):
        assert [stage.decode(x.token_ids[:-1]) for x in sample.contexts()] == [f"<s>{letter}{n}" for n in range(7)]


def test_a_call_at_import_is_refused_with_its_line_when_the_file_is_only_hashed(playing, provider):
    code = """
        import openai
        openai.OpenAI().completions.create(model="", prompt="warm up")
        def run(row): ...
    """
    with pytest.raises(InputError, match=r"only within an episode.*own\.py, line 4"):
        episode_code(load_recipe(playing(code, AGENT)))
    assert not provider.keys


def test_code_that_is_meant_to_call_other_models_keeps_the_provider(playing, provider, tmp_path):
    """The two agents share a module, and the signature of the one with `base_url` is not in its file's source."""
    (tmp_path / "shared.py").write_text(
        "import json, os, urllib.request as http\n"
        "URL, KEY = os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY']\n"
        "def ask(url=URL):\n"
        "    request = http.Request(url + '/completions', b'{\"prompt\": \"a\"}', {'authorization': KEY})\n"
        "    return json.load(http.urlopen(request))['choices'][0]['text'] == 'provider'\n"
        "def judged(row, base_url):\n"
        "    return {'policy': not ask(base_url), 'judge': ask()}"
    )
    recipe = playing("from shared import ask, judged\ndef run(row): return {'policy': not ask()}", AGENT)
    other = {"type": "agent", "function": f"{tmp_path}/own.py:judged"}
    rows = recipe["data"]["train"]
    (copy := tmp_path / "copy.jsonl").write_text('{"prompt": "b"}')
    recipe["data"]["train"] = [{"name": rows}, {"name": str(copy), "environment": other}]
    with staged(recipe) as stage:
        grades = [dict(x.grade.components) for x in stage.play()]
    assert sorted(grades, key=len) == [{"policy": 1}] * 2 + [{"policy": 1, "judge": 1}] * 2
    assert provider.keys == [KEY] * 2


def test_only_the_runs_own_episodes_get_in_and_a_killed_proxy_is_replaced(playing, tmp_path):
    code = f"""
        import os, pathlib, urllib.request
        URL = os.environ["OPENAI_BASE_URL"]
        pathlib.Path("{tmp_path}/url").write_text(URL)
        def run(row):
            urllib.request.urlopen(URL + "/completions", b'{{"prompt": "a"}}')
            pathlib.Path("{tmp_path}/ended").write_text(os.environ["OPENAI_BASE_URL"])
            return 1
    """

    def proxies():
        family = psutil.Process().children(recursive=True)
        return [x for x in family if x.status() != psutil.STATUS_ZOMBIE and "client_proxy" in " ".join(x.cmdline())]

    with staged(playing(code, AGENT)) as stage:
        proxies()[0].kill()
        assert [x.grade.reward for x in stage.play()] == [1, 1]
        for url in ((tmp_path / name).read_text() for name in ("url", "ended")):
            assert httpx.get(f"{url}/models", trust_env=False).status_code == 401
            assert httpx.post(f"{url}/completions", json={"prompt": "a"}, trust_env=False).status_code == 401


def test_a_secret_that_only_the_agent_knows_is_masked_in_its_error(playing):
    code = """
        import os
        from pawl.components.errors import PawlError
        def run(row):
            os.environ["SEARCH_APIKEY"] = "from-a-dotenv-file"
            raise PawlError("from-a-dotenv-file was refused")
    """
    with staged(playing(code, AGENT), "rollout.episodes.retries=0") as stage:
        assert all("failed: *** was refused" in sample.grade.error for sample in stage.play())
