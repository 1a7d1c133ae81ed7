"""From the text of a formula to its plan."""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rec.errors import suggest
from rec.features.formula.functions import CHOOSE, CONSTANTS, FUNCTIONS, NEGATE, OPERATORS, POWER
from rec.features.formula.plan import Call, Constant, Draw, Formula, Step, Variable

MAX_LENGTH = 10_000
MAX_NESTING = 50
NAME = r"[^\W\d]\w*"

_TOKEN = re.compile(
    rf"(?P<number>([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)|(?P<name>{NAME})"
    r"|(?P<symbol>\|\||&&|\*\*|[<>=!]=|\S)"
)
_HABITS = {
    "**": "Write x ^ y.",
    "%": "Write mod(x, y).",
    "=": "Write x == y.",
    "!": "Write x == 0.",
    "and": "Write x && y.",
    "or": "Write x || y.",
    "if": "Write condition ? x : y.",
}
_CONTEXT = 30


def parse_formula(text: str, variables: Iterable[str]) -> Formula:
    """The plan for a formula in these variables. Raises ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    return _Parser(text, list(variables)).parse()


class _Token(NamedTuple):
    kind: str | None
    text: str
    start: int


class _Parser:
    """Recursive descent. Chains are loops, so only nesting deepens Python's stack."""

    def __init__(self, text: str, variables: list[str]) -> None:
        self._text = text
        self._variables = variables
        self._tokens = (_Token(found.lastgroup, found[0], found.start()) for found in _TOKEN.finditer(text))
        self._end = _Token("end", "", len(text.rstrip()))
        self._next = next(self._tokens, self._end)
        self._steps: list[Step] = []
        self._depth = 0
        self._draws = 0

    def parse(self) -> Formula:
        self._conditional()
        self._expect("", "an operator")
        return Formula(tuple(self._steps))

    def _conditional(self) -> None:
        branches = 0
        self._binary()
        while self._accept("?"):
            self._nested(self._conditional)
            self._expect(":", "':'")
            self._binary()
            branches += 1
        self._steps += [Call(CHOOSE, 3)] * branches

    def _binary(self, loosest: int = 0) -> None:
        self._signed()
        while self._next.text in OPERATORS and OPERATORS[self._next.text][0] >= loosest:
            precedence, function = OPERATORS[self._advance().text]
            self._binary(precedence + 1)
            self._steps.append(Call(function, 2))

    def _signed(self) -> None:
        """A sign is looser than a power on its right: `-2^2` is -4."""
        negative = False
        while self._next.text in ("+", "-"):
            negative ^= self._advance().text == "-"
        self._operand()
        if self._accept("^"):
            self._nested(self._signed)
            self._steps.append(Call(POWER, 2))
        if negative:
            self._steps.append(Call(NEGATE, 1))

    def _operand(self) -> None:
        token = self._advance()
        if token.kind == "number":
            if math.isinf(value := float(token.text)):
                raise self._error(token, "the number is too large")
            self._steps.append(Constant(value))
        elif token.kind == "name" and self._accept("("):
            self._call(token)
        elif token.kind == "name":
            self._steps.append(self._named(token))
        elif token.text == "(":
            self._nested(self._conditional)
            self._expect(")", "an operator or ')'")
        else:
            raise self._unexpected(token, "a number, a name or '('")

    def _named(self, token: _Token) -> Step:
        name = token.text
        if name in self._variables:
            return Variable(name)
        if name in CONSTANTS:
            return Constant(CONSTANTS[name])
        if name in FUNCTIONS or name == "rnd":
            remedy = f"Write {name}(...), or list it among the variables."
        elif self._next.text == ":" and name in ("user", "item", "context", "feature"):
            remedy = "Name a variable without its side."
        else:
            remedy = suggest(name, [*self._variables, *CONSTANTS])
        raise self._error(token, f"{name!r} is not a variable", remedy)

    def _call(self, token: _Token) -> None:
        name = token.text
        if name == "rnd":
            self._expect(")", "')', as rnd takes no arguments")
            self._steps.append(Draw(self._draws))
            self._draws += 1
            return
        if name not in FUNCTIONS:
            remedy = _HABITS.get(name) or suggest(name, [*FUNCTIONS, "rnd"])
            raise self._error(token, f"{name!r} is not a function", remedy)
        function, given = FUNCTIONS[name], 0
        while not given or self._accept(","):
            self._nested(self._conditional)
            given += 1
        self._expect(")", "an operator, ',' or ')'")
        if function.arity not in (None, given):
            raise self._error(
                token, f"{name} takes {function.arity} argument{'s' * (function.arity != 1)}, not {given}"
            )
        self._steps.append(Call(function, given))

    def _nested(self, rule: Callable[[], None]) -> None:
        if self._depth == MAX_NESTING:
            raise self._error(self._next, f"the formula is nested more than {MAX_NESTING} deep")
        self._depth += 1
        rule()
        self._depth -= 1

    def _advance(self) -> _Token:
        token, self._next = self._next, next(self._tokens, self._end)
        return token

    def _accept(self, symbol: str) -> bool:
        if found := self._next.text == symbol:
            self._advance()
        return found

    def _expect(self, symbol: str, wanted: str) -> None:
        if not self._accept(symbol):
            raise self._unexpected(self._next, wanted)

    def _unexpected(self, token: _Token, wanted: str) -> ValueError:
        found = repr(token.text) if token.text else "the end"
        return self._error(token, f"expected {wanted}, but found {found}", _HABITS.get(token.text, ""))

    def _error(self, token: _Token, what: str, remedy: str = "") -> ValueError:
        """The message is one line, with a marker in it, since callers indent and prefix it."""
        start = token.start
        before, after = self._text[max(start - _CONTEXT, 0) : start], self._text[start : start + _CONTEXT]
        excerpt = " ".join(f"{before}>>>{after}".split())
        return ValueError(f"{what}, at character {start + 1}: `{excerpt}`. {remedy}".rstrip())
