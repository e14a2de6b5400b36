"""Prepares the docstrings, which are written to be read as plain text, for Markdown."""

import re

from griffe import Extension


class PlainText(Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        text, *example = re.split(r"^Example:$", obj.docstring.value, maxsplit=1, flags=re.M)
        # Outside backticks, these characters belong to formulas and shapes: (*batch, n), E[x].
        text = re.sub(r"(`[^`]*`)|[*\[\]]", lambda match: match[1] or f"\\{match[0]}", text)
        # Only the plural heading is parsed as a console session.
        obj.docstring.value = "Examples:".join([text, *example])
