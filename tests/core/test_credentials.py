"""The filter of credentials. Every credential here is made up."""

import ast
import dataclasses
import importlib.util
import json
import random
import re
import string
import sys
import uuid
import warnings
from pathlib import Path

import pytest

from hookfit import HookfitWarning, UsageError, describe, fit, hookimpl, snapshot
from hookfit.toolkit import as_plain, hide_secrets, secret_filter, warn_inexact
from hookfit.values import credentials
from reference import make_loader, make_model

WEAK, RANDOM = "s3cr3t", "Vb4madeUPq9Xc2Rt7Ln0Ks"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(credentials, "_remembered", set())


def train(**options):
    return fit(make_model(), make_loader(), steps=2, progress=False, **options)


def assert_hidden(value, secret):
    hidden = hide_secrets(value)
    assert secret not in repr(hidden)
    assert hide_secrets(hidden) == hidden, "A message may pass through the filter twice."


NAMES = [
    *("api_key_openai", "apiKeyOpenAI", "OPENAI_API_KEY_2", "hf_token_write", "token_hf"),
    *("key_wandb", "apikey", "hftoken", "myapikey", "x-api-key", "access_token_prod"),
    *("aws_access_key_id", "aws_session_token", "password_db", "passwd2", "dbpassword"),
    *("client_secret", "clientsecret", "slack_token", "hub_token", "private_key"),
    *("Proxy-Authorization", "Set-Cookie", "Ocp-Apim-Subscription-Key", "db.pw", "pass", "jwt"),
    *("api_keys", "credentials", "token"),
]
TEXTS = [
    "{name}={value}",
    "failed with {name}={value} at step 3",
    "Settings(lr=0.1, {name}='{value}')",
    "{name}=b'{value}', b=2",
    '{{"lr": 0.1, "{name}": "a {value}"}}',
    '{{"{name}":"{value}',
    r"{{\"{name}\": \"a {value}\"}}",
    "{{'{name}': ['a', '{value}']}}",
    "[('Accept', 'a'), ('{name}', '{value}')]",
    "os.environ['{name}'] = '{value}'",
    "[db]\n{name} = {value}\nport = 1",
    "train.py --lr 1 --{name} {value} --epochs 2",
    "train.py --{name}='a {value}'",
    "https://host/a?b=1&{name}={value}&c=2",
    "Server=host;{name}={value};Port=1",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_named_credential_in_every_form(name):
    for form in TEXTS:
        assert_hidden(form.format(name=name, value=WEAK), WEAK)
    assert_hidden(f"db:\n  {name}: {WEAK}-and-more\n  port: 1", WEAK)
    for value in ({name: WEAK}, {name: {"a": [WEAK]}}, [(name, WEAK)], ["a.py", f"--{name}", WEAK]):
        assert_hidden(value, WEAK)


@pytest.mark.parametrize(
    "value",
    [
        "Authorization: Basic s3cr3t",
        "authorization:Token s3cr3t",
        'Authorization: Digest username="me", response="s3cr3t"',
        "curl -H 'X-Api-Key: s3cr3t' host",
        "Cookie: theme=dark; session=s3cr3t",
        "db:\n  password: a long s3cr3t\n  token: s3cr3t",
        {"auth_header": "Basic s3cr3t", "env": [{"name": "HF_TOKEN", "value": "s3cr3t"}]},
        "curl -u me:s3cr3t host",
        "Incorrect password: s3cr3t",
        "me:s3cr3t@db.example.org:5432/runs",
        str(Path("https://me:s3cr3t@host/data")),
        "https://s3cr3t@host/a and https://me:a@s3cr3t@host/b and redis://:s3cr3t@host",
        "https://host/a?key=s3cr3t&X-Amz-Signature=s3cr3t&code=s3cr3t&sig=s3cr3t",
        "https://api.telegram.org/bot12:s3cr3t/sendMessage",
        "-----BEGIN RSA PRIVATE" + " KEY-----\nabc\ns3cr3t\n-----END RSA PRIVATE KEY-----",
        ".".join(["eyJmadeup00000", "eyJs3cr3t00000", "abc"]),
        "glpat-" + "s3cr3t" * 4,
        {"https://me:s3cr3t@host/data": 0.7, "hf_" + "s3cr3t" * 6: 1},
        ["+db.password=a s3cr3t", "--header", "Authorization: Basic s3cr3t"],
    ],
)
def test_headers_urls_and_known_forms(value):
    assert_hidden(value, WEAK)


def test_generated_keys_under_a_name_that_may_be_a_settings():
    generator = random.Random(0)
    alphabets = string.hexdigits[:16], string.ascii_letters + string.digits + "+/"
    keys = ["".join(generator.choices(alphabet, k=40)) for alphabet in alphabets * 200]
    for key in [*keys, str(uuid.UUID(int=generator.getrandbits(128)))]:
        assert_hidden({"key_of_acme": key, "tokens": [key], "api_keys": {key: "me"}}, key)
        assert_hidden(["--api-keys", "a", key], key)
        assert_hidden(f"Incorrect API key provided: {key}. The token '{key}' has expired.", key)


def test_a_credential_that_yaml_has_read_as_a_number():
    config = {"password": 1234, "api_key": 12345678, "hf_token": 10**15}
    assert hide_secrets(config) == dict.fromkeys(config, "<hidden>")


def test_only_the_credential_goes():
    text = "GET https://me:pw@host/a?token=abc&n=2\nAuthorization: Basic abc\nAccept: text/csv"
    assert hide_secrets(text) == (
        "GET https://<hidden>@host/a?token=<hidden>&n=2\nAuthorization: <hidden>\nAccept: text/csv"
    )
    weights = hide_secrets({"https://a:b@host": 1, "https://c:d@host": 2})
    assert weights == {"https://<hidden>@host": 1, "https://<hidden>@host'": 2}


@pytest.mark.parametrize(
    "value",
    [
        {"max_tokens": "4k", "token_dropout": "0.1", "key_dim": 64, "eos_token": "END"},
        {"secret": 7, "api_tokens": 10**9},
        {"token": 128001, "hashing_key": 15485863, "num_tokens": 10**13, "use_auth_token": True},
        {"api_key_env": "OPENAI_API_KEY", "password_file": "/run/db", "secret_length": "32"},
        {"state_dict_key": "encoder.layer1.0.conv2d_3x3.bn2", "signature": "(x) -> y"},
        {"token_model": "BertForTokenClassification", "key_model": "Qwen/Qwen2.5-0.5B-Instruct"},
        {"columns": ["token", "label"], "forward_pass": "fused", "author": "me"},
        {"commit": "3f2a9c1d5e7b4a6f8c0d2e4b6a8c0e1f3a5b7c9d", "model": "org/name:v1@main"},
        ["--token", "--max-tokens", "5", "--pad-token", "PAD", "data.txt"],
        "mailto:me@example.com, ubuntu:22.04@sha256:ab12 and http://host:80?to=me@example.com",
        "size mismatch for dist_token: copying a param with shape (1, 1, 8)",
        "No credentials: log in first. Next token: the",
        "loss/token=3.21 ms_per_token: 4ms tokens: 512 token=None ('token', 'label')",
    ],
)
def test_what_only_sounds_secret_stays(value):
    assert hide_secrets(value) == value


@pytest.mark.slow
def test_the_settings_of_transformers_stay():
    """The arguments of every config, tokenizer and processor, with their defaults."""
    from transformers import TrainingArguments

    folder = Path(importlib.util.find_spec("transformers").origin).parent
    settings = {(field.name, "text") for field in dataclasses.fields(TrainingArguments)}
    argument = re.compile(r"""^ +([a-z]\w*)(?:: [^=\n]+ = |=)(?:"(.*)"|(\w+)),?$""", re.MULTILINE)
    for kind in ("configuration", "tokenization", "processing"):
        for path in folder.glob(f"**/{kind}_*.py"):
            for name, text, other in argument.findall(path.read_text()):
                if other.isdigit() or text:
                    settings.add((name, text or int(other)))
                elif not name.endswith("token"):  # A token's name alone cannot always tell.
                    settings.add((name, "text"))
    assert len(settings) > 3000 and ("word_delimiter_token", "|") in settings
    hidden = {name for name, value in settings if hide_secrets(value, name) != value}
    assert hidden == {"hub_token"}


@pytest.mark.slow
def test_no_message_of_the_project_is_mistaken_for_a_credential():
    root, hide = Path(__file__).parents[2], secret_filter()
    for path in [*root.glob("core/**/*.py"), *root.glob("plugins/*/hookfit_*/**/*.py")]:
        if path.stem not in ("credentials", "secret_signs"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
            assert [hide(text, "") for text in texts] == texts, path


@pytest.mark.timeout(60)  # In quadratic time, these would take minutes.
@pytest.mark.parametrize(
    "piece", ["a", "a=", "key=", "key=[", "a://b:", "a:", " ", "token ", "'token': '", "eyJ", "-"]
)
def test_a_credential_after_a_long_text(piece):
    assert WEAK not in hide_secrets(f"{piece * 30_000}\nhttps://me:{WEAK}@host")


@pytest.mark.parametrize("source", ["environment", "flag", "flag=", "config", "plugin"])
def test_a_known_credential_is_hidden_where_it_has_no_name(source, monkeypatch):
    class Notify:
        def __init__(self, password):
            self.password = password

        @hookimpl
        def on_fit_start(self):
            pass

    secret, text = "made/up+42", "Login as made/up+42 failed at https://host/made%2Fup%2B42"
    assert hide_secrets(text) == text
    if source == "environment":
        monkeypatch.setenv("ACME_PASSWORD", secret)
    elif source.startswith("flag"):
        words = ["--password", secret] if source == "flag" else [f"--password={secret}"]
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
    else:
        train(
            **{"config": {"password": secret}}
            if source == "config"
            else {"plugins": [Notify(secret)]}
        )
    assert hide_secrets(text) == "Login as <hidden> failed at https://host/<hidden>"


def test_a_password_that_is_a_common_word_does_not_hide_that_word():
    config = {"password": "postgres", "database": "postgres"}
    assert as_plain(config) == {"password": "<hidden>", "database": "postgres"}


@pytest.mark.parametrize(
    "options",
    [
        {"config": json.dumps({"api_key": RANDOM})},
        {"config": f"https://a-long-name-of-an-account:{RANDOM * 2}@host/config.yaml"},
        {"run_dir": f"s3://key:{RANDOM}@bucket/run"},
        {"epochs": {"token": RANDOM}},
        {"plugins": [f"wandb?api_key={RANDOM}"]},
    ],
)
def test_a_refused_argument_is_not_quoted_with_its_credential(options):
    with pytest.raises(UsageError, match="<hidden>") as caught:
        train(**options)
    assert RANDOM[:8] not in repr(caught.value)


def test_what_plugins_say_is_neither_shown_nor_stored(capsys):
    text = f"see https://me:{RANDOM}@host"

    class Talker:
        @hookimpl
        def transform_record(self, state, record):
            state.print(text)
            warnings.warn(text, HookfitWarning, stacklevel=1)
            return {**record, "note": text}

        @hookimpl
        def get_stop_reason(self, state):
            return text if state.epoch and not state.in_epoch else None

        def state_dict(self):
            warn_inexact(text)
            return {}

        def load_state_dict(self, saved):
            pass

    with pytest.warns(HookfitWarning) as warned:
        state = fit(make_model(), make_loader(), epochs=2, plugins=[Talker()])
        saved = snapshot(state)
    assert state.stop_reason == state.history[-1]["note"] == "see https://<hidden>@host"
    said = [saved, describe(state), capsys.readouterr(), [str(each.message) for each in warned]]
    assert RANDOM not in repr(said)


def test_a_second_error_at_the_end_is_noted_without_its_credential():
    @hookimpl
    def on_fit_start(state):
        state.add_cleanup(lambda: int(f"token={RANDOM}"))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        train(plugins=[on_fit_start])
    assert "token=<hidden>" in caught.value.__notes__[-1]
