"""Select cells with a pandas query. A run stores the query, so it is restricted to what cannot execute code."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS, normalize_key
from opscorrect.cells.roles import find_column
from opscorrect.errors import InputError, format_names
from opscorrect.io.tables import format_value

_TEXT_METHODS = {"startswith", "endswith", "contains"}
_METHODS = {"isin", "isna", "notna", "isnull", "notnull", "between", "abs", "str", *_TEXT_METHODS}
_NODES = (
    ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword, ast.Name, ast.Constant,
    ast.List, ast.Tuple, ast.Load, ast.boolop, ast.operator, ast.unaryop, ast.cmpop,
)  # fmt: skip
_BOOLEAN_OPERATORS = {"&": "and", "|": "or"}
_QUOTED_NAME = re.compile(r"`([^`]+)`")
_MAX_LEVEL_COUNT = 50  # A numeric column with more distinct values is a measurement, and may lack any one value.


def list_query_columns(query: str | None) -> list[str]:
    """List the columns that a query names."""
    return list(_parse_query(query)[1].values()) if query else []


def evaluate_query(cell_table: pd.DataFrame, query: str, aliases: Mapping[str, str]) -> np.ndarray:
    """Mark the cells that a query keeps.

    Parameters
    ----------
    cell_table
        The cells, with roles as columns.
    query
        A pandas expression. Any spelling of a plate, well or tile matches: `plate == 1` and `plate == "001"`, or
        `well != "A1"` and `well != "A01"`, mean the same.
    aliases
        The user's name for the column of each role.

    Returns
    -------
    A boolean for each cell.

    Raises
    ------
    InputError
        If the query is invalid, names a value that no cell has, or keeps no cell.
    """
    tree, variables = _parse_query(query)
    columns = {
        variable: cell_table[find_column(cell_table, name, aliases, "--query")] for variable, name in variables.items()
    }
    try:
        resolver = _ValueResolver(query, columns)
        tree = resolver.visit(tree)
        operands = {variable: _convert_to_numbers(column) for variable, column in columns.items()} | resolver.masks
        result = pd.eval(ast.unparse(tree), engine="python", local_dict=operands, global_dict={})
        is_kept = result.astype("boolean").fillna(False).to_numpy(bool)
    except InputError:
        raise
    except re.error as error:
        raise InputError(
            f"--query {query} has an invalid regular expression: {error}. Correct it, or pass regex=False to contains."
        ) from None
    except (TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError) as error:
        raise InputError(
            f"--query {query} does not give true or false for each cell: {error}. Check that the columns hold numbers."
        ) from None
    if not is_kept.any():
        raise InputError(f"--query {query} keeps no cell. Loosen it, or check how the table spells its values.")
    return is_kept


def _parse_query(query: str) -> tuple[ast.Expression, dict[str, str]]:
    """Return the query's syntax tree, and the column that each of its variables stands for."""
    variables = {name: f"quoted_{index}" for index, name in enumerate(_QUOTED_NAME.findall(query))}
    text = _QUOTED_NAME.sub(lambda match: variables[match[1]], query).strip()
    try:
        # In a pandas query, & and | bind as loosely as `and` and `or`.
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        text = " ".join(_BOOLEAN_OPERATORS.get(token.string, token.string) for token in tokens)
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, tokenize.TokenError) as error:
        raise InputError(
            f'--query {query} is not an expression ({error.args[0]}). Write it like "area > 100".'
        ) from None
    for node in ast.walk(tree):
        if not (isinstance(node, _NODES) or (isinstance(node, ast.Attribute) and node.attr in _METHODS)):
            raise InputError(
                f"--query {query} is not supported. Use columns, values, operators and {', '.join(sorted(_METHODS))}."
            )
    names = {variable: name for name, variable in variables.items()}
    return tree, {node.id: names.get(node.id, node.id) for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _convert_to_numbers(column: pd.Series) -> pd.Series:
    """Convert a categorical whose names are all numbers, so that `tile > 3` works."""
    if column.dtype == "category":
        numbers = pd.to_numeric(column.cat.categories, errors="coerce")
        if numbers.notna().all():
            return pd.Series(np.append(numbers, np.nan)[column.cat.codes], index=column.index)
    return column


def _get_literals(node: ast.expr) -> list | None:
    """Return the values of a constant or of a list of constants; None for any other expression."""
    try:
        value = ast.literal_eval(node)
    except ValueError:
        return None
    return list(value) if isinstance(value, list | tuple) else [value]


class _ValueResolver(ast.NodeTransformer):
    """Replace each comparison of a column with given values by a variable that holds its result."""

    def __init__(self, query: str, columns: Mapping[str, pd.Series]) -> None:
        self.query = query
        self.columns = columns
        self.masks: dict[str, pd.Series] = {}

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operator, *other_operators = node.ops
        if not other_operators and isinstance(operator, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
            for variable, other in ((node.left, node.comparators[0]), (node.comparators[0], node.left)):
                if isinstance(variable, ast.Name) and (values := _get_literals(other)) is not None:
                    mask = self._match_values(self.columns[variable.id], values)
                    return self._add_mask(~mask if isinstance(operator, ast.NotEq | ast.NotIn) else mask)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Attribute(ast.Name(variable), "isin"), [argument]) if _get_literals(argument) is not None:
                return self._add_mask(self._match_values(self.columns[variable], _get_literals(argument) or []))
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name(variable), "str"), method)) if method in _TEXT_METHODS:
                return self._add_mask(self._match_text(self.columns[variable], method, node))
        return self.generic_visit(node)

    def _add_mask(self, mask: pd.Series) -> ast.Name:
        variable = f"query_mask_{len(self.masks)}"
        self.masks[variable] = mask
        return ast.Name(variable)

    def _match_values(self, column: pd.Series, values: list) -> pd.Series:
        if column.dtype != "category":
            return self._match_numbers(column, values)
        normalize = LOCATION_KEYS.get(str(column.name), str)
        names = column.cat.categories
        matches = []
        for value in values:
            to_key = normalize if isinstance(value, str) or column.name in LOCATION_KEYS else normalize_key
            key = to_key(format_value(value) or "")
            value_matches = [name for name in names if to_key(name) == key]
            if not value_matches:
                raise self._make_unmatched_error(column, repr(value))
            matches += value_matches
        return column.isin(matches)

    def _match_numbers(self, column: pd.Series, values: list) -> pd.Series:
        is_match = pd.Series(False, index=column.index)
        for value in values:
            number = float(pd.to_numeric(value, errors="coerce"))
            is_equal = (column == number).fillna(False).astype(bool)
            # `count != 0` and `flag == True` are filters that a clean table may pass whole.
            is_level = not isinstance(value, bool) and not number <= 0
            if not is_equal.any() and is_level and (np.isnan(number) or column.nunique() <= _MAX_LEVEL_COUNT):
                raise self._make_unmatched_error(column, repr(value))
            is_match |= is_equal
        return is_match

    def _match_text(self, column: pd.Series, method: str, call: ast.Call) -> pd.Series:
        names = pd.Series(column.astype("category").cat.categories.map(str), dtype=object)
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # pandas warns of groups in a pattern.
            is_match = getattr(names.str, method)(*arguments, **keywords).to_numpy(bool)
        if not is_match.any():
            raise self._make_unmatched_error(column, ast.unparse(call))
        is_match = np.append(is_match, bool(keywords.get("na")))
        return pd.Series(is_match[column.astype("category").cat.codes], index=column.index)

    def _make_unmatched_error(self, column: pd.Series, value: str) -> InputError:
        return InputError(
            f"In --query {self.query}, {value} matches no cell. Remove it, or use one of the values of {column.name}: "
            f"{format_names(sorted(column.dropna().unique()), 12)}."
        )
