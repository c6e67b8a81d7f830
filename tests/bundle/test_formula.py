import math
import random

import numpy as np
import pytest

from bundle.formula import MAX_DEPTH, MAX_LENGTH, parse_formula

NAN = math.nan


def evaluate_formula(text, **cells):
    return parse_formula(text).evaluate({name: np.array([cell]) for name, cell in cells.items()}, 1)[0]


def test_operator_precedence_matches_python():
    rng = random.Random(0)

    def generate_expression(depth):
        if not depth:
            return rng.choice(["a", "b", "2.5", "3e-1", "-a", "b ^ 2", "-b ^ -.5", "a ^ b ^ 0.5", "exp(b)", "log(a)"])
        template = rng.choice(
            ["{} + {}", "{} - {}", "{} * {}", "{} / b / a + {}", "({} - {})", "min({}, {})", "max({}, {})"]
        )
        return template.format(generate_expression(depth - 1), generate_expression(rng.randrange(depth)))

    for _ in range(200):
        text, names = generate_expression(4), {"a": rng.uniform(1, 3), "b": rng.uniform(1, 3)}
        expected = eval(text.replace("^", "**"), {"exp": math.exp, "log": math.log}, names)
        assert evaluate_formula(text, **names) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, NAN) for text in ("x + 1", "x < 1", "x != 1", "x ^ 0", "min(x, 1)", "max(1, x)", "not x", "other")),
        *((text, NAN) for text in ("1 / 0", "log(0)", "sqrt(-1)", "exp(1000)", "1e999", "1 / 0 > 5", "sex != 'male'")),
        ("if(x > 1, 2, 3)", NAN),
        ("if(1, 2, x)", 2),
        ("if(0, x, 2 > 1, 5, x, 6, 7)", 5),
        ("coalesce(x, 1 / 0, 4, 5)", 4),
        ("missing(x) + missing(3) + missing(sex == 'male')", 2),
        ("x or 2", 1),
        ("x or 0", NAN),
        ("x and 0", 0),
        ("x and 1", NAN),
        ("1 or 0 and 0", 1),
        ("not 1 > 2 and -3", 1),
        ("1.4 - 1.1 >= 0.3", 1),
        ("(`the ward` == 'ICU') + (`the ward` != \"ICU\")", 1),
    ],
)
def test_missing_values_and_conditions(text, expected):
    assert evaluate_formula(text, x=NAN, sex=None, **{"the ward": "ICU"}) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "in place of its end"),
        ("a b", "'b' at character 3"),
        ("a.real", "'.' at character 2"),
        ("a ** 2", "a number, a name or a bracket"),
        ("(a", "closing bracket"),
        ("1 < a < 3", "`and` between"),
        ("'male'", "a number, a name or a bracket"),
        ("print(a)", "no function 'print'"),
        ("if(a, 1)", "pairs of a condition"),
        ("(" * (MAX_DEPTH + 1) + "a" + ")" * (MAX_DEPTH + 1), "nests at most"),
        ("-" * 5_000 + "a", "nests at most"),
        ("a+" * MAX_LENGTH + "a", "characters"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_syntax_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        parse_formula(text)


def test_formulas_at_the_length_and_depth_limits_evaluate():
    assert evaluate_formula("+".join("a" * (MAX_LENGTH // 2)), a=1.0) == MAX_LENGTH // 2
    assert evaluate_formula("abs(" * MAX_DEPTH + "a" + ")" * MAX_DEPTH, a=-2.0) == 2
