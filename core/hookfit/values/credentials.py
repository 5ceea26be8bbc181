"""Keeping credentials out of what a run stores and sends."""

import re
from collections.abc import Mapping

from hookfit.values.types import Tree

HIDDEN = "<hidden>"

# Matched against a name in lower case, with "_" between its words.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|(^|_)(secrets?|credentials?|authorization|cookie|webhook)(_|$)"
    r"|(^|_)(token|auth|pwd|sig|signature|connection_string|apikey|authtoken)$"
    r"|(^|_)(api|access|private|account|auth|license|wandb|comet|openai|hf)_key(_id)?$"
)
_PASSWORD = re.compile(r"pass(word|wd)$", re.IGNORECASE)
# A tokenizer's special tokens are settings.
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|bos|eos|unk|sep|cls|mask|start|end|stop|special)_token$")
_USER_IN_URL = re.compile(r"(?<=://)[^/\s?#]+@")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(?==("[^"]*"|'[^']*'|[^\s&;]+))""")


def hide_secrets(value: Tree, name: str = "") -> Tree:
    """A copy of a text, or of nested dicts and lists, with credentials replaced by "<hidden>".

    It hides text under a name such as `password`, `hf_token` or `apiKey`, the same in `name=value`
    inside a text, and the user and password in a URL. It cannot know a secret by its value alone.

    Args:
        value: A plain value, or dicts and lists of them.
        name: The key or flag that `value` was given under.

    Example:
        hide_secrets("https://me:pw@host/runs?token=abc")  # "https://<hidden>@host/runs?token=<hidden>"
    """
    if isinstance(value, Mapping):
        is_secret = _is_secret(name)
        return {k: hide_secrets(each, name if is_secret else str(k)) for k, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [hide_secrets(each, name) for each in value]
    if type(value) is int and _PASSWORD.search(name):  # YAML reads a password of digits as one.
        return HIDDEN
    if not isinstance(value, str) or not value:
        return value
    if _is_secret(name):
        return HIDDEN
    text = _USER_IN_URL.sub(f"{HIDDEN}@", value)
    for found in reversed([*_ASSIGNMENT.finditer(text)]):
        if _is_secret(found[1]) and HIDDEN not in found[2]:
            text = text[: found.start(2)] + HIDDEN + text[found.end(2) :]
    return text


def _is_secret(name: str) -> bool:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    return bool(_SECRET_NAME.search(words)) and not _SPECIAL_TOKEN.search(words)
