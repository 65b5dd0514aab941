"""Parses a regular expression as tiktoken (fancy-regex and the regex crate) or tokenizers (Oniguruma) reads it.

Whatever is not known to mean exactly what the tree says is refused.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from typing import NoReturn, TypeAlias

from kernelproof.bpe.pretokenize import unicode
from kernelproof.bpe.pretokenize.charset import ANY, CODE_POINTS, CharSet

MAX_DEPTH = 32  # of groups, classes and repeats
MAX_RANGES = 400_000  # of code points, in all of a pattern's classes: some 600 times \p{L}


class UnsupportedError(ValueError):
    """Its message continues "the pattern is not supported: it"."""


class Dialect(Enum):
    TIKTOKEN = "tiktoken"
    ONIGURUMA = "Oniguruma"


@dataclass(frozen=True)
class Concat:
    items: tuple["Expression", ...]


@dataclass(frozen=True)
class Choice:
    branches: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Expression"
    least: int
    most: int | None
    lazy: bool = False


@dataclass(frozen=True)
class Atomic:
    body: "Expression"


@dataclass(frozen=True)
class Ahead:
    body: "Expression"
    negated: bool = False


@dataclass(frozen=True)
class Behind:
    body: CharSet
    negated: bool = False


Expression: TypeAlias = CharSet | Concat | Choice | Repeat | Atomic | Ahead | Behind


def parse(regex: str, dialect: Dialect) -> Expression:
    return _Parser(regex, dialect).whole()


def walk(expression: Expression) -> Iterator[Expression]:
    """It and everything inside it."""
    yield expression
    match expression:
        case Concat(parts) | Choice(parts):
            for part in parts:
                yield from walk(part)
        case Repeat(body) | Atomic(body) | Ahead(body) | Behind(body):
            yield from walk(body)


def shortest(expression: Expression) -> int:
    """No match has fewer characters."""
    match expression:
        case Concat(items):
            return sum(map(shortest, items))
        case Choice(branches):
            return min(map(shortest, branches))
        case Repeat(body, least):
            return least * shortest(body)
        case Atomic(body):
            return shortest(body)
    return int(isinstance(expression, CharSet))


def _share_an_ambiguous_start(branches: list[Expression]) -> bool:
    """The regex crate turns `a?a|a?b` into `a?(?:a|b)`, which matches more of "ab", in the parts that it is given."""
    rows = [branch.items for branch in branches if isinstance(branch, Concat)]
    for index, (item, *others) in enumerate(zip(*rows, strict=False)):
        if len(rows) < len(branches) or any(other != item for other in others):
            break
        if any(isinstance(part, Choice | Repeat) for part in walk(item)) and not isinstance(item, Atomic):
            repeated = item.body if isinstance(item, Repeat) and isinstance(item.body, CharSet) else ANY
            if any(repeated & _first(row[index + 1 :]) for row in rows):
                return True
    return False


def _first(items: tuple[Expression, ...]) -> CharSet:
    """A match of these starts with one of those characters, or else this is ANY."""
    match items:
        case (CharSet() as chars, *_):
            return chars
        case (Repeat(CharSet() as chars, least), *_) if least:
            return chars
    return ANY


@dataclass(frozen=True)
class _Flags:
    ignore_case: bool = False
    dot_all: bool = False
    multiline: bool = False


_NEWLINE = CharSet.of("\n")
_TEXT_START, _TEXT_END = Behind(ANY, negated=True), Ahead(ANY, negated=True)
_CONTROLS = dict(zip("aefnrtv", "\a\x1b\f\n\r\t\v", strict=True))
_FLAG_LETTERS = {
    Dialect.TIKTOKEN: {"i": "ignore_case", "s": "dot_all", "m": "multiline"},
    Dialect.ONIGURUMA: {"i": "ignore_case", "m": "dot_all"},
}
_COUNTS = r"\{(?=,?[0-9])([0-9]{0,6})(,?)([0-9]{0,6})\}"


class _Parser:
    def __init__(self, regex: str, dialect: Dialect) -> None:
        self._regex, self._dialect, self._onig = regex, dialect, dialect is Dialect.ONIGURUMA
        self._at = self._ranges = 0
        self._folded = ""  # the last character, if it was a literal whose case is ignored

    def whole(self) -> Expression:
        flags = _Flags(multiline=self._onig)
        # Anywhere else, the two engines and their releases disagree on how far such flags reach.
        while found := self._take(r"\(\?([a-z]+)\)"):
            flags = self._with(flags, found[1], True)
        expression = self._choice(flags, 0)
        if self._at < len(self._regex):
            self._refuse("a ) that closes nothing")
        return expression

    def _peek(self, regex: str) -> re.Match[str] | None:
        return re.compile(regex, re.DOTALL).match(self._regex, self._at)

    def _take(self, regex: str) -> re.Match[str] | None:
        if found := self._peek(regex):
            self._at = found.end()
        return found

    def _refuse(self, feature: str) -> NoReturn:
        raise UnsupportedError(f"uses {feature}")

    def _deeper(self, depth: int) -> int:
        if depth >= MAX_DEPTH:
            self._refuse(f"more than {MAX_DEPTH} levels of nesting")
        return depth + 1

    def _counted(self, chars: CharSet) -> CharSet:
        self._ranges += len(chars.edges) // 2
        if self._ranges > MAX_RANGES:
            self._refuse(f"more than {MAX_RANGES:,} ranges of characters")
        return chars

    def _with(self, flags: _Flags, letters: str, value: bool) -> _Flags:
        known = _FLAG_LETTERS[self._dialect]
        for letter in letters:
            if letter not in known:
                self._refuse(f"the flag {letter}")
        return replace(flags, **{known[letter]: value for letter in letters})

    def _choice(self, flags: _Flags, depth: int) -> Expression:
        branches = [self._concat(flags, depth)]
        while self._take(r"\|"):
            self._folded = ""
            branches.append(self._concat(flags, depth))
        if not self._onig and branches[1:] and _share_an_ambiguous_start(branches):
            self._refuse("alternatives that all start with the same repeat or choice, which tiktoken may reorder")
        return Choice(tuple(branches)) if branches[1:] else branches[0]

    def _concat(self, flags: _Flags, depth: int) -> Expression:
        items: list[Expression] = []
        while self._peek(r"[^|)]"):
            item = self._repeated(self._atom(flags, depth), depth)
            items += item.items if isinstance(item, Concat) else [item]
        return items[0] if len(items) == 1 else Concat(tuple(items))

    def _repeated(self, body: Expression, depth: int) -> Expression:
        while found := self._take(rf"[?*+]|{_COUNTS}"):
            depth, counted, exact = self._deeper(depth), found[0][0] == "{", found[2] == ""
            least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}.get(found[0]) or (
                int(found[1] or 0),
                int(found[1]) if exact else int(found[3]) if found[3] else None,
            )
            if most is not None and most < least:
                self._refuse(f"the repeat {found[0]}")
            if most != 1 and not shortest(body):
                self._refuse("a repeat of something that can be empty")
            if counted:
                self._note_literal(self._folded)
            # Oniguruma reads {n}? and {m,n}+ as two repeats.
            body = Repeat(body, least, most, lazy=not (self._onig and exact) and bool(self._take(r"\?")))
            if not (self._onig and (counted or body.lazy)) and self._take(r"\+"):
                body = Atomic(body)
            elif least == most == 1:
                body = body.body
            if not self._onig:
                break
        return body

    def _atom(self, flags: _Flags, depth: int) -> Expression:
        if self._take(r"\("):
            return self._group(flags, self._deeper(depth))
        if found := self._take(rf"[?*+]|{_COUNTS}"):
            self._refuse(f"{found[0]} where there is nothing to repeat")
        if self._peek(r"\{[0-9,]" if self._onig else r"\{"):
            self._refuse("a { that is not escaped and starts no repeat")
        other: Expression | None
        if found := self._take(r"[$^]|\\[AbBzZ]"):
            other = self._anchor(found[0], flags)
        elif self._take(r"\."):
            other = ANY if flags.dot_all else ~_NEWLINE
        elif self._take(r"\["):
            other = self._brackets(flags, depth, outermost=True)
        else:
            other = self._class_escape(flags, in_brackets=False)
        if other is not None:
            self._folded = ""
            return other
        char = self._character()
        self._note_literal(char if flags.ignore_case else "")
        return unicode.in_any_case(CharSet.of(char)) if flags.ignore_case else CharSet.of(char)

    def _note_literal(self, char: str) -> None:
        """Where it ignores case, Oniguruma also matches ß for ss and ss for ß, by rules that its optimizer changes."""
        if self._onig and char:
            pair = (self._folded + char).casefold()
            if len(pair) > 1 and (len(char.casefold()) > 1 or any(pair in f for f in unicode.long_folds().values())):
                self._refuse(f"{self._folded + char!r} in any case, which can match another number of characters")
        self._folded = char

    def _group(self, flags: _Flags, depth: int) -> Expression:
        opening = found[0] if (found := self._take(r"\?(?:>|<?[=!])")) else ""
        if not opening and (found := self._take(r"\?([a-z]*)(?:-([a-z]+))?:")):
            flags = self._with(self._with(flags, found[1], True), found[2] or "", False)
        elif not opening and not self._take(r"\?P?<[A-Za-z_]\w*>") and (found := self._peek(r"\?.?")):
            self._refuse(f"a group that opens with ({found[0]}")
        body = self._choice(flags, depth)
        if not self._take(r"\)"):
            self._refuse("a ( that is not closed")
        if opening in ("?<=", "?<!"):
            branches = body.branches if isinstance(body, Choice) else (body,)
            if len(sets := [branch for branch in branches if isinstance(branch, CharSet)]) < len(branches):
                self._refuse("a look-behind of other than one character")
            return Behind(CharSet.union(sets), negated=opening == "?<!")
        return Atomic(body) if opening == "?>" else Ahead(body, negated=opening == "?!") if opening else body

    def _anchor(self, anchor: str, flags: _Flags) -> Expression:
        if anchor in (r"\b", r"\B"):
            word, differ = self._counted(self._word(in_brackets=False)), anchor == r"\b"
            return Choice(tuple(Concat((Behind(word, no), Ahead(word, no != differ))) for no in (False, True)))
        if anchor == r"\Z":
            if not self._onig:
                self._refuse(anchor)
            return Ahead(Concat((Repeat(_NEWLINE, 0, 1), _TEXT_END)))
        if anchor == "$" and flags.multiline:
            return Ahead(~_NEWLINE, negated=True)
        if anchor == "^" and self._onig:  # no line starts after a text's last newline
            return Choice((_TEXT_START, Concat((Behind(_NEWLINE), Ahead(ANY)))))
        if anchor == "^" and flags.multiline:
            return Behind(~_NEWLINE, negated=True)
        return _TEXT_START if anchor in ("^", r"\A") else _TEXT_END

    def _word(self, in_brackets: bool) -> CharSet:
        word = unicode.named("word")
        if not self._onig:
            return word
        # Oniguruma leaves out the two joiners. Outside brackets it looks Latin-1 up in a table of its own.
        return (word & ~CharSet.of("\u200c\u200d")) | CharSet.of("" if in_brackets else "²³¹¼½¾")

    def _class_escape(self, flags: _Flags, in_brackets: bool) -> CharSet | None:
        chars: CharSet | None
        if found := self._take(r"\\([dhsw]|[DHSW])"):
            negated, letter = found[1].isupper(), found[1].lower()
            if letter == "h":
                chars = CharSet.of("0123456789ABCDEFabcdef")
            else:
                chars = self._word(in_brackets) if letter == "w" else unicode.named({"d": "nd", "s": "space"}[letter])
        elif found := self._take(r"\\([pP])(?:\{(\^?)([^}]*)\}" + (")" if self._onig else "|([A-Z]))")):
            negated, name = (found[1] == "P") != bool(found[2]), found[found.lastindex or 0]
            if not self._onig:
                name = re.sub(r"(?i)^(?:sc|script|gc|general_?category)[=:]", "", name)
            if (chars := unicode.of_property(name) if name.isascii() else None) is None:
                self._refuse(f"the property {found[0]}")
            if flags.ignore_case and not self._onig:
                chars = unicode.in_any_case(chars)
        else:
            return None
        return self._counted(~chars if negated else chars)

    def _brackets(self, flags: _Flags, depth: int, outermost: bool) -> CharSet:
        """The regex crate folds each operand. Oniguruma folds only the whole, before its own negation."""
        depth, negated = self._deeper(depth), bool(self._take(r"\^"))
        operands = [self._operand(flags, depth, first=True)]
        while self._take("&&"):
            operands.append(self._operand(flags, depth, first=False))
        self._take(r"\]")
        if flags.ignore_case and not self._onig:
            operands = list(map(unicode.in_any_case, operands))
        chars = reduce(CharSet.__and__, operands)
        if self._onig and negated and not outermost and not ~chars & ~unicode.named("ascii"):
            self._refuse("a nested [^…] that leaves only ASCII, which Oniguruma can get wrong")
        if flags.ignore_case and self._onig and outermost:
            if not negated and chars & CharSet.of(unicode.long_folds()):
                self._refuse("a class in any case with a character such as ß, which can match several characters")
            chars = unicode.in_any_case(chars)
        return self._counted(~chars if negated else chars)

    def _operand(self, flags: _Flags, depth: int, first: bool) -> CharSet:
        items: list[CharSet] = []
        while not self._peek("&&" if first and not items else r"&&|\]"):
            if found := self._peek(r"\[:(?:\^?\w+:\])?|--" + ("" if self._onig else "|~~")):
                self._refuse(f"{found[0]} in a class")
            chars = self._brackets(flags, depth, False) if self._take(r"\[") else self._class_escape(flags, True)
            if chars is None:
                low = high = self._character()
                if self._take(r"-(?![-\]\[]|&&)"):
                    high = self._character()
                if high < low:
                    self._refuse(f"the range {low}-{high}")
                chars = CharSet((ord(low), ord(high) + 1))
            if self._peek(r"-(?:\[|&&)"):
                self._refuse("a range without a last character")
            items.append(chars)
        if not items:
            self._refuse("&& with nothing on one side")
        return CharSet.union(items)

    def _character(self) -> str:
        # To Oniguruma, \x80 and above are single bytes of UTF-8.
        short = r"x([0-7][0-9A-Fa-f])" if self._onig else r"x([0-9A-Fa-f]{2})|U([0-9A-Fa-f]{8})|[uU]\{([0-9A-Fa-f]+)\}"
        if found := self._take(rf"\\(?:x\{{([0-9A-Fa-f]{{1,8}})\}}|u([0-9A-Fa-f]{{4}})|{short})"):
            code = int(found[found.lastindex or 0], 16)
        elif found := self._take(r"\\([aefnrtv])"):
            code = ord(_CONTROLS[found[1]])
        elif found := self._take(r"[^\\]|\\[^0-9A-Za-z" + ("]" if self._onig else "<>]")):
            code = ord(found[0][-1])
        else:
            self._refuse(f"the escape {found[0]}" if (found := self._peek(r"\\.?")) else "a [ that is not closed")
        if code >= CODE_POINTS or 0xD800 <= code < 0xE000:
            self._refuse(f"U+{code:X}, which is no character")
        return chr(code)
