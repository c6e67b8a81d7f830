"""Parses formulas over features with this grammar, and evaluates them on arrays. They are never executed as code.

    formula    = conjunct {"or" conjunct}
    conjunct   = negation {"and" negation}
    negation   = "not" negation | comparison
    comparison = sum [("<" | "<=" | ">" | ">=" | "==" | "!=") sum]
    sum        = product {("+" | "-") product}
    product    = signed {("*" | "/") signed}
    signed     = "-" signed | atom ["^" signed]
    atom       = number | name | name ("==" | "!=") 'text' | function "(" formula {"," formula} ")" | "(" formula ")"

True is 1 and false is 0. A missing operand or a non-finite result gives a missing value. Only `if`, `coalesce`,
`missing`, `and` and `or` can give a value despite a missing operand.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from bundle.arrays import Floats
from bundle.errors import suggest_choice

MAX_LENGTH = 10_000
"""In characters. A published equation with a hundred terms takes about 3,000."""
MAX_DEPTH = 32
"""The nesting limit for brackets, calls, signs and powers."""
_MAX_ARGUMENTS = 64
_COMPARISON_DECIMALS = 9  # so that 1.4 - 1.1 >= 0.3 is true despite floating-point error

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<name>[^\W\d]\w*|`[^`]+`)
    |(?P<string>'[^']*'|"[^"]*")
    |(?P<sign>[<>=!]=|\S)""",
    re.VERBOSE,
)

Operation = Callable[..., Floats]


def _propagate_missing(operation: Callable[..., Any]) -> Operation:
    """Wrap `operation` to return NaN wherever an operand is NaN. In NumPy, NaN < 1 is false and NaN ^ 0 is 1."""
    return lambda *operands: np.where(np.isnan(operands).any(axis=0), np.nan, operation(*operands))


def _make_comparison(compare: Callable[..., Any]) -> Operation:
    return _propagate_missing(lambda left, right: compare(np.round(left - right, _COMPARISON_DECIMALS), 0))


def _apply_or(left: Floats, right: Floats) -> Floats:
    return np.where((np.abs(left) > 0) | (np.abs(right) > 0), 1.0, left + right)


def _apply_and(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.where((left == 0) | (right == 0), 0.0, np.abs(np.sign(left) * np.sign(right))))


def _apply_if(*arguments: Floats) -> Floats:
    """Evaluate `condition, value, ..., otherwise`. Reaching a missing condition gives a missing value."""
    result = arguments[-1]
    for condition, value in reversed(list(zip(arguments[:-1:2], arguments[1::2], strict=True))):
        result = np.where(np.isnan(condition), np.nan, np.where(condition == 0, result, value))
    return result


def _apply_coalesce(*arguments: Floats) -> Floats:
    return reduce(lambda result, other: np.where(np.isnan(result), other, result), arguments)


@dataclass(frozen=True)
class _Function:
    operation: Operation
    arity: range = range(1, 2)
    usage: str = "one value"


_VARIADIC = (range(2, _MAX_ARGUMENTS + 1), f"2 to {_MAX_ARGUMENTS} values")
_FUNCTIONS = {
    "abs": _Function(np.abs),
    "exp": _Function(np.exp),
    "log": _Function(np.log),
    "log10": _Function(np.log10),
    "sqrt": _Function(np.sqrt),
    "missing": _Function(lambda values: np.isnan(values).astype(float)),
    "min": _Function(lambda *arguments: reduce(np.minimum, arguments), *_VARIADIC),
    "max": _Function(lambda *arguments: reduce(np.maximum, arguments), *_VARIADIC),
    "coalesce": _Function(_apply_coalesce, *_VARIADIC),
    "if": _Function(
        _apply_if, range(3, _MAX_ARGUMENTS, 2), "pairs of a condition and a value, then the value otherwise"
    ),
}
_COMPARISONS = {"<": lt, "<=": le, ">": gt, ">=": ge, "==": eq, "!=": ne}


@dataclass(frozen=True)
class Reference:
    name: str
    category: str | None = None
    """If set, the value is whether the feature `name` equals this category."""

    def evaluate(self, column: NDArray[Any]) -> Floats:
        if self.category is None:
            return np.asarray(column, float)
        return np.array([cell == self.category if isinstance(cell, str) else np.nan for cell in column], float)


@dataclass(frozen=True)
class _Apply:
    operation: Operation
    arity: int


_NEGATION: tuple[float, _Apply] = (0.0, _Apply(_propagate_missing(np.equal), 2))


@dataclass(frozen=True)
class Formula:
    """A compiled formula, as a program for a stack machine."""

    steps: tuple[float | Reference | _Apply, ...]
    """In postfix order."""

    @property
    def references(self) -> list[Reference]:
        return [step for step in self.steps if isinstance(step, Reference)]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(reference.name for reference in self.references))

    def evaluate(self, columns: Mapping[str, NDArray[Any]], row_count: int) -> Floats:
        """Return a float for each row.

        Numeric columns contain floats and categorical columns objects, with NaN or None for a missing value. A name
        that is not in `columns` is missing in every row.

        >>> parse_formula("if(sex == 'male', 2, 1) * age").evaluate(
        ...     {"sex": np.array(["male", "female", None]), "age": np.array([30.0, 40.0, 50.0])}, 3
        ... ).tolist()
        [60.0, 40.0, nan]
        """
        stack: list[Floats] = []
        for step in self.steps:
            if isinstance(step, _Apply):
                with np.errstate(all="ignore"):
                    values = step.operation(*stack[-step.arity :])
                del stack[-step.arity :]
            elif isinstance(step, Reference):
                values = step.evaluate(columns[step.name]) if step.name in columns else np.full(row_count, np.nan)
            else:
                values = np.full(row_count, step)
            stack.append(np.where(np.isfinite(values), values, np.nan))
        return stack[0]


def parse_formula(text: str) -> Formula:
    """Compile `text`, or raise ValueError with the position of the syntax error."""
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"The formula has {len(text):,} characters; expected at most {MAX_LENGTH:,}. Split it into features."
        )
    parser = _Parser(text)
    parser.parse_formula()
    if parser.token:
        parser.raise_syntax_error("an operator or the end")
    return Formula(tuple(parser.steps))


class _Parser:
    """A recursive-descent parser, with one method for each rule of the grammar."""

    def __init__(self, text: str) -> None:
        self.tokens = list(_TOKEN.finditer(text))
        self.index = 0
        self.depth = 0
        self.steps: list[float | Reference | _Apply] = []

    @property
    def token(self) -> str:
        return self.tokens[self.index][0] if self.index < len(self.tokens) else ""

    def peek_kind(self, offset: int = 0) -> str | None:
        return self.tokens[self.index + offset].lastgroup if self.index + offset < len(self.tokens) else None

    def consume_token(self) -> str:
        token = self.token
        self.index += 1
        return token

    def accept_token(self, token: str) -> bool:
        return self.token == token and bool(self.consume_token())

    def raise_syntax_error(self, expected: str) -> NoReturn:
        actual = f"{self.token[:20]!r} at character {self.tokens[self.index].start() + 1}" if self.token else "its end"
        raise ValueError(f"The formula needs {expected} in place of {actual}.")

    def parse_nested(self, rule: Callable[[], None]) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"A formula nests at most {MAX_DEPTH} deep. One `if` can take many conditions.")
        rule()
        self.depth -= 1

    def parse_chain(self, parse_operand: Callable[[], None], operations: Mapping[str, Operation]) -> None:
        parse_operand()
        while self.token in operations:
            operation = operations[self.consume_token()]
            parse_operand()
            self.steps.append(_Apply(operation, 2))

    def parse_formula(self) -> None:
        self.parse_chain(self.parse_conjunct, {"or": _apply_or})

    def parse_conjunct(self) -> None:
        self.parse_chain(self.parse_negation, {"and": _apply_and})

    def parse_negation(self) -> None:
        if self.accept_token("not"):
            self.parse_nested(self.parse_negation)
            self.steps += _NEGATION
        else:
            self.parse_comparison()

    def parse_comparison(self) -> None:
        self.parse_sum()
        if self.token in _COMPARISONS:
            compare = _make_comparison(_COMPARISONS[self.consume_token()])
            self.parse_sum()
            self.steps.append(_Apply(compare, 2))
        if self.token in _COMPARISONS:
            self.raise_syntax_error("`and` between two comparisons")

    def parse_sum(self) -> None:
        self.parse_chain(self.parse_product, {"+": np.add, "-": np.subtract})

    def parse_product(self) -> None:
        self.parse_chain(self.parse_signed, {"*": np.multiply, "/": np.divide})

    def parse_signed(self) -> None:
        if self.accept_token("-"):
            self.parse_nested(self.parse_signed)
            self.steps.append(_Apply(np.negative, 1))
            return
        self.parse_atom()
        if self.accept_token("^"):
            self.parse_nested(self.parse_signed)
            self.steps.append(_Apply(_propagate_missing(np.power), 2))

    def parse_atom(self) -> None:
        if self.peek_kind() == "number":
            self.steps.append(float(self.consume_token()))
        elif self.accept_token("("):
            self.parse_nested(self.parse_formula)
            self.expect_closing_bracket()
        elif self.peek_kind() == "name" and self.token not in ("and", "or", "not"):
            self.parse_name(self.consume_token().strip("`"))
        else:
            self.raise_syntax_error("a number, a name or a bracket")

    def parse_name(self, name: str) -> None:
        if self.accept_token("("):
            self.parse_call(name)
        elif self.token in ("==", "!=") and self.peek_kind(1) == "string":
            is_negated = self.consume_token() == "!="
            self.steps.append(Reference(name, self.consume_token()[1:-1]))
            if is_negated:
                self.steps += _NEGATION
        else:
            self.steps.append(Reference(name))

    def parse_call(self, name: str) -> None:
        if not (function := _FUNCTIONS.get(name)):
            raise ValueError(f"A formula has no function '{name[:40]}'. {suggest_choice(name, _FUNCTIONS)}")
        argument_count = 1
        self.parse_nested(self.parse_formula)
        while self.accept_token(","):
            self.parse_nested(self.parse_formula)
            argument_count += 1
        self.expect_closing_bracket()
        if argument_count not in function.arity:
            raise ValueError(f"`{name}` takes {function.usage}; got {argument_count}.")
        self.steps.append(_Apply(function.operation, argument_count))

    def expect_closing_bracket(self) -> None:
        if not self.accept_token(")"):
            self.raise_syntax_error("an operator or a closing bracket")
