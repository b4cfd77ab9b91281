"""Shortens the JavaScript client as it is served: no needless spaces, and short names for what only it sees.

Those are private members, variables, functions, and the classes that extend none, with their camelCase
methods: every public class extends one. This knows only as much of the language as the client uses, and
simpleio.js states the rules.
"""

import re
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
_TWO_WORDS = re.compile(r"\w[\w$]")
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
    is_inner_method: bool = False  # it is declared here, in a class that is not public
    ends_scope: bool = False  # it ends a top-level statement or a member of a class


def shorten(source: str) -> str:
    tokens = list(_classify(list(_split(source))))
    variables = {token.text for token in tokens if token.is_variable}
    top_level = (token.text for token in tokens if token.is_top_level)
    shared = dict(zip(top_level, _names("", _LETTERS.upper()), strict=False))
    inner = (token.text for token in tokens if token.is_inner_method)
    methods = dict(zip(inner, _names("$", _LETTERS), strict=False))
    local: dict[str, str] = {}
    private: dict[str, str] = {}
    pieces = [""]
    for token in tokens:
        text = "let" if token.is_name and token.text == "const" else token.text
        if text == "class":
            private.clear()
        elif text[0] == "#":
            text = "#" + _name_in(private, text)
        elif token.is_name and text in shared:
            text = shared[text]
        elif token.is_name and text in variables:
            text = _name_in(local, text)
        elif not token.is_name:
            text = methods.get(text, text)
        if token.is_shorthand:
            text = f"{methods.get(token.text, token.text)}:{text}"
        if token.ends_scope:
            local.clear()
        if text == "}" and pieces[-1] in (";", ","):
            pieces.pop()
        pieces.append(f" {text}" if _TWO_WORDS.fullmatch(pieces[-1][-1:] + text[0]) else text)
    return "".join(pieces)


def _name_in(scope: dict[str, str], name: str) -> str:
    return scope.setdefault(name, _LETTERS[len(scope) % 26] + "_" * (len(scope) // 26))


def _names(prefix: str, letters: str) -> Iterable[str]:
    return (prefix + "".join(each) for size in (1, 2) for each in product(letters, repeat=size))


def _split(source: str) -> Iterator[str]:
    for text in _TOKEN.findall(source):
        pieces = _IN_TEMPLATE.split(text) if text[0] == "`" else [text]
        for index, piece in enumerate(pieces):
            yield from _split(piece) if index % 2 else [piece]


def _classify(texts: list[str]) -> Iterator[_Token]:
    within, opens_class, is_public = ["module"], False, False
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
            if text in ("class", "extends"):
                opens_class, is_public = True, text == "extends"
            is_key = within[-1] == "object" and before in ("{", ",")
            is_member = within[-1] == "class" and before in ("{", ";", "}", "get", "async")
            token.is_name = not is_member and not (is_key and after in (":", "("))
            token.is_shorthand = token.is_name and is_key
            token.is_inner_method = is_member and not is_public and not text.islower()
            is_declared = before in _DECLARES or (before == "class" and after == "{")
            token.is_top_level = is_declared and within == ["module"]
            stands_alone = after in _AFTER_VARIABLE and text[0].islower() and text not in _NOT_VARIABLES
            token.is_variable = token.is_name and (before in _DECLARES or stands_alone)
        token.ends_scope = text in (";", "}") and within[-1] in ("module", "class")
        yield token
