import json

import pytest

from pawl.components.core.home import credential
from pawl.components.core.secret_checks import require_no_secret
from pawl.components.errors import InputError, brief
from pawl.components.secrets import masked

VALUE = "a1/b2+c3 d4'e5=f6g7"


@pytest.mark.parametrize(
    "name", ["MY_API_KEY", "APIKEY", "KEY_2", "OPENAI_KEY_BACKUP", "PGPASSWORD", "GITHUB_PAT", "hf_token", "DB_PASS"]
)
def test_the_value_of_a_secret_variable_is_masked_in_each_spelling(monkeypatch, name):
    monkeypatch.setenv(name, VALUE)
    for form in (VALUE, "a1%2Fb2%2Bc3%20d4%27e5%3Df6g7", "a1%2Fb2%2Bc3+d4%27e5%3Df6g7"):
        assert masked(f"no: x{form}.") == "no: x***."


@pytest.mark.parametrize(
    ("variables", "text", "expected"),
    [
        ({"DB_PASSWORD": "hunter"}, "hunter is wrong, hunters", "*** is wrong, hunters"),
        ({"API_KEYS": "aaaaaaaaaaa1,bbbbbbbbbbb2"}, "bad bbbbbbbbbbb2", "bad ***"),
        ({"MY_TOKEN": "abcdefghijkl1\n"}, "bad b'abcdefghijkl1\\n'", "bad b'***\\n'"),
        ({"AWS_SECRET_ACCESS_KEY": "/" + "aB1" * 13}, "bad /" + "aB1" * 13, "bad ***"),
        ({}, "postgresql://me:p@ss@db:5432/x", "postgresql://me:***@db:5432/x"),
        ({}, "for url 'http://h/v1?key=abc&q=1&access_token=d'", "for url 'http://h/v1?key=***&q=1&access_token=***'"),
        ({}, "{'Authorization': 'Basic bWU6cHc='}", "{'Authorization': 'Basic ***'}"),
        ({}, "Illegal header value b'Bearer abc123def'", "Illegal header value b'Bearer ***'"),
        ({}, '{"x-api-key": "abc"}', '{"x-api-key": "***"}'),
        ({}, "host=db password=abc user=me", "host=db password=*** user=me"),
        ({}, f"ghp_{'a' * 36} hf_{'b' * 34} sk-proj-{'c' * 40} AKIA{'D' * 16}", "*** *** *** ***"),
    ],
)
def test_secrets_are_masked(monkeypatch, variables, text, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert masked(text) == expected


def test_other_text_stays(monkeypatch):
    settings = {"MAX_TOKENS": "1024", "PROMPT_KEY": "question", "OPENAI_API_KEY": "unused", "RAY_AUTH_MODE": "token"}
    for name, value in (settings | {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/my/account.json"}).items():
        monkeypatch.setenv(name, value)
    text = (
        "KeyError: 'question' has 1024 unused tokens; a bearer token is missing at http://h:80/a?b=1, for "
        "task-with-a-rather-long-name in /etc/my/account.json; hf_hub_download() got key=3"
    )
    assert masked(text) == text


def test_an_error_is_masked_before_it_is_cut(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sekretvalue-1234567890abc")
    assert brief(ValueError("x" * 470 + "sekretvalue-1234567890abc")).endswith("x***")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"type": "service_account", "private_key": "-----BEGIN PRIVATE KEY-----\nMIIEvQ\n-----END"}),
        json.dumps({"type": "authorized_user", "refresh_token": "1//" + "a" * 40}, indent=1),
        "-----BEGIN OPENSSH PRIVATE KEY-----\r\nb3Bl",
        f"[default]\naws_secret_access_key = {'a' * 40}\n",
        "apiVersion: v1\r\nkind: Secret\r\n",
        f"OPENAI_API_KEY=sk-proj-{'a' * 48}",
    ],
)
def test_a_key_file_is_refused(content):
    with pytest.raises(InputError, match=r"^file holds a"):
        require_no_secret(content.encode(), "file")


def test_pawls_own_credentials_are_masked_and_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("PAWL_HOME", str(tmp_path / "home"))
    key, pair = credential("endpoint"), credential("prefect", "pawl:")
    assert masked(f"{key} and {pair}") == "*** and pawl:***"
    with pytest.raises(InputError, match="holds the credential in"):
        require_no_secret(f"api_key: {key}", "gym.yaml")
