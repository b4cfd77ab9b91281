"""Shortens the JavaScript client as it is served: no needless spaces, and short names for what only it sees.

Those are private members, and variables and functions. Properties, methods and classes keep their names. This
knows only as much of the language as the client uses: simpleio.js states the rules.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

_LETTERS = "etsirnaohlcdupmgfwybkvxjqz"  # the commonest first, which compresses best
_TOKEN = re.compile(
    r""" "(?:[^"\\]|\\.)*" | '[^']*' | `[^`]*` | (?<=[ (!])/(?![ ])(?:[^/\\]|\\.)+/\w*  # literals
    | \d[\w.]* | \#?\w+ | \.\.\. | => | [=!]==? | \S""",
    re.VERBOSE,
)
_IN_TEMPLATE = re.compile(r"(?<=\$\{)([^}]*)")
_BEFORE_BLOCK = {")", "=>", ";", "{", "}", "else", "try", "catch", "finally"}
_DECLARES = {"const", "let", "function"}
_AFTER_VARIABLE = {",", ")", "}", "]", "=", "=>"}
_NOT_VARIABLES = {"this", "null", "undefined", "true", "false", "globalThis"}


@dataclass
class _Token:
    text: str
    is_name: bool = False  # a word that is no property: a variable, a global or a keyword
    is_shorthand: bool = False  # it names a property too, as in `{ body }`
    is_variable: bool = False  # its place shows that it is one
    is_top_level: bool = False  # it is declared here, for the whole module
    ends_scope: bool = False  # it ends a top-level statement or a member of a class


def shorten(source: str) -> str:
    tokens = list(_classify(list(_split(source))))
    variables = {token.text for token in tokens if token.is_variable}
    private = Counter(token.text for token in tokens if token.text[0] == "#")
    shared = dict(zip((name for name, _ in private.most_common()), _names("#", _LETTERS), strict=False))
    top_level = [token.text for token in tokens if token.is_top_level]
    shared.update(zip(top_level, _names("", _LETTERS.upper()), strict=False))
    local: dict[str, str] = {}
    pieces = [""]
    for token in tokens:
        text = "let" if token.is_name and token.text == "const" else token.text
        if text[0] == "#" or (token.is_name and text in shared):
            text = shared[text]
        elif token.is_name and text in variables:
            text = local.setdefault(text, _LETTERS[len(local) % 26] + "_" * (len(local) // 26))
        if token.is_shorthand:
            text = f"{token.text}:{text}"
        if token.ends_scope:
            local.clear()
        if text == "}" and pieces[-1] in (";", ","):
            pieces.pop()
        if pieces[-1][-1:].isidentifier() or pieces[-1][-1:].isdigit():
            text = f" {text}" if text[0].isalnum() else text
        pieces.append(text)
    return "".join(pieces)


def _names(prefix: str, letters: str) -> Iterable[str]:
    return (prefix + "".join(each) for size in (1, 2) for each in product(letters, repeat=size))


def _split(source: str) -> Iterator[str]:
    for text in _TOKEN.findall(source):
        pieces = _IN_TEMPLATE.split(text) if text[0] == "`" else [text]
        for index, piece in enumerate(pieces):
            yield from _split(piece) if index % 2 else [piece]


def _classify(texts: list[str]) -> Iterator[_Token]:
    within, opens_class = ["module"], False
    for before, text, after in zip([";", *texts], texts, [*texts[1:], ""], strict=False):
        token = _Token(text)
        if text == "{":
            within.append("class" if opens_class else "block" if before in _BEFORE_BLOCK else "object")
            opens_class = False
        elif text in ("(", "["):
            within.append(text)
        elif text in ("}", ")", "]"):
            within.pop()
        elif text.isidentifier() and before != ".":
            opens_class |= text == "class"
            is_key = within[-1] == "object" and before in ("{", ",")
            is_member = within[-1] == "class" and before in ("{", ";", "}", "get", "async")
            token.is_name = not is_member and not (is_key and after in (":", "("))
            token.is_shorthand = token.is_name and is_key
            token.is_top_level = before in _DECLARES and within == ["module"]
            stands_alone = after in _AFTER_VARIABLE and text[0].islower() and text not in _NOT_VARIABLES
            token.is_variable = token.is_name and (before in _DECLARES or stands_alone)
        token.ends_scope = text in (";", "}") and within[-1] in ("module", "class")
        yield token
