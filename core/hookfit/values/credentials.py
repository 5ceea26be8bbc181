"""Keeping credentials out of what a run stores, sends and prints."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from urllib.parse import quote

from hookfit.values.secret_signs import (
    KNOWN_FORM,
    is_distinctive,
    is_secret,
    is_secret_name,
    looks_random,
    may_be_secret_name,
    words_of,
)
from hookfit.values.types import Tree

HIDDEN = "<hidden>"

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_NAME = re.compile(r"[A-Za-z][\w.-]*")
_WORD_WITH_NAME = re.compile(r"([\w.+-]+)=(\S.*)")

_LOGIN = re.compile(
    r"""
    (?<=://) [^/\s?\#"]+ (?=@)
    # A password may hold "/", "?" or "#". A port and a path, as in host:80/a@b, are no password.
    # `Path` leaves a URL with one slash.
    | (?:(?<=://)|(?<=\w\w:/)) [^/\s?\#:@\["]* : (?!\d+[/?]) [^\s@"]{1,256} (?=@)
    # With no scheme, only a host's name or address tells it from model:v1@main.
    | (?<![\w.%+:/-]) (?!mailto:) [\w.%+-]+ : [^\s@/"']{1,256}
      (?=@(?:localhost|[\w.-]+\.[a-z]{2,}\b|\d+\.\d+\.\d+\.\d+))
    | (?:(?<=\s-u\ )|(?<=--user[ =])) ["']? [^\s:]{1,256} : \S+
    """,
    re.VERBOSE,
)
# What comes before a value in a text. The quotes of JSON inside JSON have backslashes.
_LABEL = re.compile(
    r"""
    (?<![\w.-]) (?P<name>[\w.-]+)
    (?: (?P<colon>:\ +|:(?=[^\s/:]))  # A header, or YAML.
      | \ ?=(?![=\s]) | \ +=\ +
      | \\?["']\]?\ *[:=]\ *
      | (?P<pair>["'],\ *)(?=b?["'])  # A header and its value, as Python prints them.
      | (?P<space>\ +)(?!-)  # A flag.
    )
    """,
    re.VERBOSE,
)
_QUOTED = r"""b?"(?:[^"\\\n]|\\.)*"|b?'(?:[^'\\\n]|\\.)*'|\\"[^"\n]*\""""
_BRACKETED = r"\[[^][]*]|\([^()]*\)|\{[^{}]*}"
_VALUE = re.compile(rf"{_QUOTED}|{_BRACKETED}|[^\s&;]+")
# A quote ends it, as in curl -H 'Cookie: a=1; b="2"' host.
_REST_OF_LINE = re.compile(rf"""{_QUOTED}|{_BRACKETED}|["']?(?:[^\r\n'"]|(?<==)"[^"\r\n]*")+""")
_INDENT = re.compile(r"(?<![^\n])[ \t]*\Z")
_HEADER_WITH_SPACES = re.compile(r"(^|_)(authorization|cookie)$")
# As in "Pass storage_options=.", "token=None" and "loss/token=3.2".
_NO_VALUE = re.compile(r"(None|null|[Tt]rue|[Ff]alse|-?\d+\.\d+(e[+-]\d+)?)?\W*")
_SENTENCE = re.compile(r"[A-Za-z][a-z]*,? [^\s#]")
_SECRET_IN_QUERY = re.compile(r"key|sig|code|\w*signature")
# As in "Incorrect API key provided: ...".
_AFTER_A_MENTION = re.compile(
    r"\b(?:keys?|tokens?|password|secret|credentials?|basic|bearer|login)\b"
    r"""(?: [a-z]{1,12}){0,2}[: ]+["'`(]?([\w+/=.~-]{16,})""",
    re.IGNORECASE,
)
_ENOUGH_TO_JUDGE = 256  # Characters of a value. The limit keeps the time linear in a text's length.

_remembered: set[str] = set()


def hide_secrets(value: Tree, name: str = "") -> Tree:
    """A copy of a text, or of nested dicts and lists, with credentials replaced by "<hidden>".

    In values and in dicts' keys, it hides:

    - text under a name such as `password`, `hf_token` or `apiKeyOpenAI`, and random-looking text
      under any other name with the word `key` or `token`;
    - the same in a text, after `name=`, `"name":`, `Name:` or `--name`, and in a command line's
      list of words;
    - the user and password in a URL;
    - the well-known forms of keys, such as Hugging Face's, GitHub's and a PEM file's;
    - wherever it appears, a credential that has such a name in the environment, on the command
      line, or in a run's config or plugins' arguments. It must have 16 characters, or 8 that
      include letters and digits.

    Settings such as `max_tokens`, `pad_token` and `key_dim` stay.

    Args:
        value: A plain value, or dicts and lists of them.
        name: The key or flag that `value` was given under.

    Example:
        hide_secrets("https://me:pw@host/runs?token=abc")  # "https://<hidden>@host/runs?token=<hidden>"
    """
    return _hide(value, name, _known_secrets())


def secret_filter() -> Callable[[Tree, str], Tree]:
    """`hide_secrets` for many calls in a row. It reads the environment only once.

    Example:
        hide = secret_filter()
        rows = [hide(value, name) for name, value in settings]
    """
    return functools.partial(_hide, known=_known_secrets())


def remember_secrets(settings: Tree, name: str = "") -> None:
    """Hide these settings' credentials from now on, also where an error quotes one with no name."""
    _remembered.update(_named_secrets(settings, name))


def _known_secrets() -> list[str]:
    """The longest come first, because one may hold another."""
    found = {*_remembered, *_named_secrets(sys.argv, "")}
    for name in os.environ:
        found.update(_named_secrets(os.environ.get(name, ""), name))
    found |= {quote(secret, safe="", errors="replace") for secret in found}
    return sorted(found, key=len, reverse=True)


def _named_secrets(value: Tree, name: str) -> Iterator[str]:
    """The credentials that no other setting would hold by chance."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_secrets(item, _name_in(value, key))
    elif isinstance(value, (list, tuple)):
        for item, its_name in zip(value, _names_of_items(value, name), strict=True):
            yield from _named_secrets(item, its_name)
    elif isinstance(value, str):
        if value.startswith("-") and (word := _WORD_WITH_NAME.fullmatch(value)):
            name, value = word.groups()
        # `PWD` and its like hold a path.
        if is_secret(name, value) and is_distinctive(value.strip()) and not os.path.isabs(value):
            yield value.strip()


def _hide(value: Tree, name: str, known: list[str]) -> Tree:
    if isinstance(value, Mapping):
        return _hide_in_mapping(value, name, known)
    if isinstance(value, (list, tuple)):
        names = _names_of_items(value, name)
        return [_hide(item, its_name, known) for item, its_name in zip(value, names, strict=True)]
    if not isinstance(value, (str, int)):
        return value
    if is_secret(name, value):
        return HIDDEN
    return _hide_in_text(value, known) if isinstance(value, str) else value


def _hide_in_mapping(mapping: Mapping[Tree, Tree], name: str, known: list[str]) -> Tree:
    holds_secrets = is_secret_name(name)
    hidden: dict[Tree, Tree] = {}
    for key, item in mapping.items():
        shown = key
        if isinstance(key, str):
            shown = HIDDEN if holds_secrets and looks_random(key) else _hide_in_text(key, known)
            while shown in hidden:  # Two keys may differ only in their credentials.
                shown += "'"
        hidden[shown] = _hide(item, name if holds_secrets else _name_in(mapping, key), known)
    return hidden


def _name_in(mapping: Mapping[Tree, Tree], key: object) -> str:
    """A list of variables or headers may have entries like {"name": "HF_TOKEN", "value": ...}."""
    return str(mapping.get("name", key) if key == "value" else key)


def _names_of_items(items: Sequence[object], name: str) -> list[str]:
    """The name that each item stands under: a flag or a header before it, or the list's own."""
    names = [name] * len(items)
    if is_secret_name(name):
        return names
    flag, flag_index = "", 0
    for index, item in enumerate(items):
        if not isinstance(item, str):
            continue
        # A flag may take several values, but what follows its first may be a file's name too.
        is_its_value = index == flag_index + 1 or looks_random(item)
        if flag and is_its_value and not item.startswith("--"):
            names[index] = flag
        if _FLAG.fullmatch(item) or (index == 0 and _is_header(items)):
            flag, flag_index = item, index
    return names


def _is_header(items: Sequence[object]) -> bool:
    """Whether this is a name and its value. A list of columns, ["token", "label"], is not."""
    if len(items) != 2 or not isinstance(items[0], str) or not isinstance(items[1], str):
        return False
    return bool(_NAME.fullmatch(items[0])) and _is_value_of_header(items[0], items[1])


def _is_value_of_header(name: str, value: str) -> bool:
    is_word = value.replace("_", "").isalpha() and value.islower()
    return not is_word or bool(_HEADER_WITH_SPACES.search(words_of(name)))


def _hide_in_text(text: str, known: list[str]) -> str:
    # In one word of a command line the shell has removed any quotes, so the value is all the rest.
    if (word := _WORD_WITH_NAME.fullmatch(text)) and is_secret(word[1], word[2]):
        return f"{word[1]}={HIDDEN}"
    for secret in known:
        text = text.replace(secret, HIDDEN)
    text = _hide_labelled(_LOGIN.sub(HIDDEN, KNOWN_FORM.sub(HIDDEN, text)))
    return _AFTER_A_MENTION.sub(_hide_if_random, text)


def _hide_if_random(mention: re.Match[str]) -> str:
    value = mention[1].rstrip(".")
    return mention[0].replace(value, HIDDEN) if looks_random(value) else mention[0]


def _hide_labelled(text: str) -> str:
    kept, position = [], 0
    for label in _LABEL.finditer(text):
        if label.start() < position or not _may_label_secret(label):
            continue
        pattern, start = _REST_OF_LINE if _takes_rest_of_line(label) else _VALUE, label.end()
        beginning = pattern.match(text, start, start + _ENOUGH_TO_JUDGE)
        if beginning and _labels_secret(label, beginning[0]):
            kept += [text[position:start], HIDDEN]
            position = (pattern.match(text, start) or beginning).end()
    return "".join(kept) + text[position:]


def _may_label_secret(label: re.Match[str]) -> bool:
    if label["space"] and not label["name"].startswith("--"):
        return False
    return may_be_secret_name(label["name"]) or _is_key_in_url(label)


def _is_key_in_url(label: re.Match[str]) -> bool:
    is_in_query = label.string.endswith(("?", "&"), 0, label.start())
    return is_in_query and bool(_SECRET_IN_QUERY.fullmatch(words_of(label["name"])))


def _takes_rest_of_line(label: re.Match[str]) -> bool:
    """Whether the value may have spaces and no quotes, as in a header or a line of YAML."""
    begins_line = _INDENT.search(label.string, max(label.start() - 32, 0), label.start())
    if label["colon"] and begins_line:
        return True
    return not label["space"] and bool(_HEADER_WITH_SPACES.search(words_of(label["name"])))


def _labels_secret(label: re.Match[str], value: str) -> bool:
    name, text = label["name"], label.string
    value = value.strip("""\\"',""")
    if _NO_VALUE.fullmatch(value) or value.startswith(HIDDEN):
        return False
    if _is_key_in_url(label):
        return True
    if label["pair"] and not _is_value_of_header(name, value):
        return False
    if label["colon"] and not _takes_rest_of_line(label):
        # Prose has colons too: "No credentials: log in first", or "Next token: the".
        is_about_text = words_of(name) == "token" and not is_distinctive(value)
        if is_about_text or _SENTENCE.match(text, label.end()):
            return False
    return is_secret(name, value)
