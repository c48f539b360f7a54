"""Users' text, such as a name or a key, made fit to print on one line of a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # with line breaks and changes of direction


def printable(text: str) -> str:
    """The text with each control character spelled as in Python, so that a terminal shows it and does not obey it."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
