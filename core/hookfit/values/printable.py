"""Making a user's text safe to print."""

import re

# Control characters, those that break a line or turn its direction, and those that UTF-8 or XML
# cannot hold. Other spaces and joiners are ordinary text in many languages, and stay.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, *, keep: str = "") -> str:
    r"""`text` with its control characters as escapes, so that they cannot steer a terminal.

    Args:
        keep: Characters to leave as they are, such as "\n" in a message of several lines.

    Example:
        logger.info("Sample: %s", printable(record["sample"]))
    """
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)
