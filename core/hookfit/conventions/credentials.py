"""Keeping credentials out of what a run stores and sends."""

import functools
import os
import re
from collections.abc import Callable, Mapping

from hookfit.values.types import Tree

HIDDEN = "<hidden>"

# These are matched against a name in lower case, with "_" between its words.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|(^|_)(secrets?|credentials?|creds|authorization|cookies?|webhook)(_|$)"
    r"|(^|_)(token|auth|pwd|sig|signature|connection_string|storage_options)(_\d+)?$"
    r"|(^|_)(api|access|secret|private|account|auth|license|wandb|comet|openai|hf)"
    r"_?(key|token)s?(_id|_value|_\d+)?$|(^|_)(db|sql|mysql|pg|smtp|mail|ftp|proxy|user)_pass$"
)
# A tokenizer's special tokens, and the words of a prompt, are settings.
_SPECIAL_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|sos|eos|eot|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop"
    r"|special|image|placeholder|initializer|instance|trigger|pool|pooling)_token$"
)
# Such a name is a credential's only if its value looks random.
_DOUBTFUL_NAME = re.compile(r"(^|_)(keys?|tokens|pass|pat|jwt|bearer)$")

_FLAG_OR_HEADER = re.compile(r"--?[A-Za-z][\w.-]*|[Aa]uthorization|[Cc]ookie")
_PASSWORD = re.compile(r"pass(word|wd)$", re.IGNORECASE)
_MARKER = re.compile(r"<[^<>]{1,30}>|\[[A-Z_]+\]")  # Such as <|im_start|> or [MASK].
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")
_SHORTEST_KEY = 16

_KNOWN_FORM = re.compile(
    r"\b(hf_|gh[pousr]_)[A-Za-z0-9]{30,}|\b(github_pat_|sk-)[\w-]{40,}"
    r"|(?<=\bBearer )[\w.~+/=-]{16,}|((?<=//hooks\.slack\.com/)|(?<=/api/webhooks/))[\w/-]+"
)
# A password may hold "/", "?" or "#". A port and a path, as in host:80/a@b, are no password.
_USER_IN_URL = re.compile(r"(?<=://)([^/\s?#:@\[]*:(?!\d+/)[^\s@]*[/?#][^\s@]*|[^/\s?#]+)@")
# name=value, "name": value, or --name value
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=([\w.-]+(?:=|["']: *)|--[\w.-]+ +(?!-))("[^"]*"|'[^']*'|[^\s&;]+))"""
)


def hide_secrets(value: Tree, name: str = "") -> Tree:
    """A copy of a text, or of nested dicts and lists, with credentials replaced by "<hidden>".

    It hides:

    - text under a name such as `password`, `hf_token` or `apiKey`, and random-looking text under
      any other name that ends in `key`;
    - the same after `name=`, `"name":` or `--name`, in a text or in a command line's list of words;
    - the user and password in a URL;
    - under any name, the long value of an environment variable such as `HF_TOKEN`, and the
      well-known forms of keys, such as Hugging Face's and GitHub's.

    Args:
        value: A plain value, or dicts and lists of them.
        name: The key or flag that `value` was given under.

    Example:
        hide_secrets("https://me:pw@host/runs?token=abc")  # "https://<hidden>@host/runs?token=<hidden>"
    """
    return _hide(value, name, _secrets_in_environment())


def secret_filter() -> Callable[[Tree, str], Tree]:
    """`hide_secrets` for many calls in a row. It reads the environment only once.

    Example:
        hide = secret_filter()
        rows = [hide(value, name) for name, value in settings]
    """
    return functools.partial(_hide, known=_secrets_in_environment())


def _hide(value: Tree, name: str, known: list[str]) -> Tree:
    if isinstance(value, Mapping):
        is_secret = _is_secret_name(name)
        return {k: _hide(item, name if is_secret else str(k), known) for k, item in value.items()}
    if isinstance(value, (list, tuple)):
        pairs = zip([None, *value], value, strict=False)
        return [_hide(item, _flag_of(item, before, name), known) for before, item in pairs]
    if type(value) is int and _PASSWORD.search(name):  # YAML reads a password of digits as one.
        return HIDDEN
    if not isinstance(value, str) or not value:
        return value
    if _is_secret(name, value):
        return HIDDEN
    # In one word of a command line the shell has removed any quotes, so the value is all the rest.
    if (word := re.fullmatch(r"([\w.+-]+)=(.+)", value)) and _is_secret(word[1], word[2]):
        return f"{word[1]}={HIDDEN}"
    text = _USER_IN_URL.sub(f"{HIDDEN}@", _KNOWN_FORM.sub(HIDDEN, value))
    for secret in known:
        text = text.replace(secret, HIDDEN)
    for found in reversed([*_ASSIGNMENT.finditer(text)]):
        if _is_secret(found[1], found[2]) and HIDDEN not in found[2]:
            text = text[: found.start(2)] + HIDDEN + text[found.end(2) :]
    return text


def _flag_of(item: object, before: object, name: str) -> str:
    """The name that a list's item stands under: the flag before it, or else the list's own."""
    is_flag = isinstance(before, str) and _FLAG_OR_HEADER.fullmatch(before)
    is_value = isinstance(item, str) and not item.startswith("--")
    return str(before) if is_flag and is_value and not _is_secret_name(name) else name


def _secrets_in_environment() -> list[str]:
    """Only long values, which no setting holds by chance. `PWD` and its like hold a path."""
    names = (name for name in os.environ if _is_secret_name(name) or name.endswith("_KEY"))
    values = {name: os.environ.get(name, "").strip() for name in names}
    return [
        value
        for name, value in values.items()
        if len(value) >= _SHORTEST_KEY and not os.path.isabs(value) and _is_secret(name, value)
    ]


def _is_secret(name: str, text: str) -> bool:
    words = _words(name)
    if _is_secret_name(name):
        return not (words.endswith("token") and _MARKER.fullmatch(text.strip("'\"")))
    is_long = len(text) >= _SHORTEST_KEY and " " not in text
    return bool(is_long and _DOUBTFUL_NAME.search(words) and len(_CHANGE_OF_KIND.findall(text)) > 3)


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(words := _words(name))) and not _SPECIAL_TOKEN.search(words)


def _words(name: str) -> str:
    """Both AWSSecretKey and --aws-secret-key give aws_secret_key."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")
