"""Checking a yes-or-no argument."""

from hookfit import UsageError


def check_flag(name: str, value: object, *, owner: str) -> bool:
    """Refuse text such as "false", which a config file may give and Python takes for true."""
    if isinstance(value, str):
        raise UsageError(f"{owner}({name}={value!r}) is text. Pass True or False, without quotes.")
    return bool(value)
