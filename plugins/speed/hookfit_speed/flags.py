"""Checking options that are on or off."""

from hookfit import UsageError


def check_flag(name: str, value: object, *, owner: str) -> None:
    """Refuse text, as a config file or a command line gives it: "false" would count as true."""
    if isinstance(value, (str, bytes)):
        raise UsageError(f"{owner}({name}={value!r}) is text. Pass True or False, without quotes.")
