"""Finding the key or column that the user means."""

import difflib
from collections.abc import Sequence

from hookfit import UsageError

_MOST_LISTED = 20


def resolve(name: str, known: Sequence[str], what: str) -> str:
    """`name` if it is known, or else the only known name that ends in it after a dot."""
    if name in known:
        return name
    endings = [each for each in known if each.endswith(f".{name}")]
    if len(endings) == 1:
        return endings[0]
    if endings:
        raise UsageError(f"{name!r} could be {' or '.join(map(repr, endings))}. Say which.")
    # Compare with the last parts too, or the prefix in "config.width" would outweigh "widht".
    full_names = {each.rpartition(".")[2]: each for each in reversed(known)}
    full_names |= {each: each for each in known}
    close = difflib.get_close_matches(str(name), full_names, n=1)
    close = close or [each for each in known if each.endswith(f"/{name}")]
    if close:
        raise UsageError(f"No run has the {what} {name!r}. Did you mean {full_names[close[0]]!r}?")
    listed = ", ".join(map(repr, known[:_MOST_LISTED])) or "none"
    more = f", and {len(known) - _MOST_LISTED} more" if len(known) > _MOST_LISTED else ""
    raise UsageError(f"No run has the {what} {name!r}. They have: {listed}{more}.")
