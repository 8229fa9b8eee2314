"""File name patterns, such as `{plate}/{well}_s{tile}.tif`.

A pattern matches the end of a path, in any letter case. `{name}` is a field, `{name:expression}` a field with a
regular expression or an integer format, `*` any text within one path component, and `.tif` any TIFF suffix.
"""

import re
from collections.abc import Iterable
from functools import cache

from opscorrect.errors import InputError

_FIELD_EXPRESSIONS = {"plate": r"[^/]+", "tile": r"[^/_.]+?", "z": r"\d+"}
_DEFAULT_EXPRESSION = r"[^/]+?"
_FIELD_SYNONYMS = {"site": "tile", "field": "tile", "fov": "tile"}
_TIFF_SUFFIX = r"(?:\.ome)?\.tiff?"
_TOKEN = re.compile(rf"(\{{(?:[^{{}}]|\{{[\d,]+\}})*\}}|\*|{_TIFF_SUFFIX}$)")


@cache
def compile_pattern(pattern: str, option: str = "--pattern") -> re.Pattern[str]:
    """Translate a pattern into a regular expression with a named group for each field.

    Parameters
    ----------
    pattern
        The file name pattern.
    option
        The option that supplied `pattern`, for the error message.

    Returns
    -------
    re.Pattern
        An expression to `search` paths with.

    Raises
    ------
    InputError
        If a brace is unmatched or the expression of a field is invalid.
    """
    try:
        return re.compile(f"(?:^|/){_translate_pattern(pattern)}$", re.IGNORECASE)
    except (re.error, OverflowError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(
            f"{option} {pattern} is not a valid pattern: {cause}. Write it like '{{well}}_s{{tile}}.tif', or with a "
            "regular expression inside a field, like '{well}_s{tile:[0-9]+}.tif'."
        ) from None


def _translate_pattern(pattern: str) -> str:
    parts = []
    field_names = set()
    for index, token in enumerate(_TOKEN.split(pattern.removeprefix("./"))):
        name, _, expression = token[1:-1].partition(":")
        name = _FIELD_SYNONYMS.get(name.lower(), name)
        if name.lower() in ("plate", "well", "tile", "channel", "z", "row", "column"):
            name = name.lower()
        if index % 2 == 0:
            if "{" in token or "}" in token:
                raise re.error("a brace is unmatched")
            parts.append(re.escape(token))
        elif token.startswith("."):
            parts.append(_TIFF_SUFFIX)
        elif not name.isidentifier():
            parts.append("[^/]*")
        elif name in field_names:
            parts.append(f"(?P={name})")
        else:
            field_names.add(name)
            if re.fullmatch(r"\d*d", expression):  # An integer format, such as 02d.
                expression = r"\d+"
            re.compile(expression)  # On its own, so that its parentheses cannot pair with those of the group.
            parts.append(f"(?P<{name}>{expression or _FIELD_EXPRESSIONS.get(name, _DEFAULT_EXPRESSION)})")
    return "".join(parts)


def match_pattern(pattern: str, paths: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the fields of each of `paths` that matches `pattern`."""
    search = compile_pattern(pattern).search
    return {path: match.groupdict() for path in paths if (match := search(path))}


def match_first_pattern(patterns: tuple[str, ...], paths: list[str]) -> tuple[str, dict[str, dict[str, str]]]:
    """Return the first of `patterns` that any of `paths` matches, and the fields of each matching path."""
    for pattern in patterns:
        if matches := match_pattern(pattern, paths):
            return pattern, matches
    return "", {}
