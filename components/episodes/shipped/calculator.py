"""Exact arithmetic for the model, in bounded time and memory."""

import ast
import math
import operator
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any

_MAX_CHARACTERS = 500
_MAX_BITS = 4096
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "round": round, "sqrt": math.sqrt}
_ALLOWED = "use only numbers, brackets, + - * / // % ** and abs(x), round(x), sqrt(x)"


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (12 + 7) * 3
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"this is not an expression; {_ALLOWED}") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("a number is too large") from None
    if value.denominator == 1:
        return str(value.numerator)
    digits = Context(prec=12 + len(str(abs(int(value)))))
    return format(digits.divide(value.numerator, value.denominator).normalize(digits), "f")


def _value(node: ast.expr) -> Fraction:
    """Evaluate an expression as a fraction, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            if not isinstance(number, int) and math.isinf(number):
                raise OverflowError
            value = Fraction(str(number))
        case ast.BinOp(op=ast.Pow()):
            value = _power(_value(node.left), _value(node.right))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            value = Fraction(_OPERATORS[type(node.op)](_value(node.left), _value(node.right)))
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            value = _OPERATORS[type(node.op)](_value(node.operand))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            value = Fraction(_FUNCTIONS[name](_value(argument)))
        case _:
            raise ValueError(_ALLOWED)
    if _bits(value) > _MAX_BITS:
        raise OverflowError
    return value


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        return Fraction(math.pow(base, exponent))
    if (_bits(base) - 1) * abs(exponent) > _MAX_BITS:  # Checked first, since computing it could take for ever.
        raise OverflowError
    return base**exponent.numerator


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
