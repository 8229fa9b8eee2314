"""Decide which column of a table has which role, and give each role one name and one type."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from opscorrect.cells.identity import LOCATION_KEYS
from opscorrect.errors import InputError, format_names
from opscorrect.io.delimited import normalize_column_name
from opscorrect.io.layouts import GENERIC, LAYOUTS, Layout
from opscorrect.io.numbers import MISSING_MARKERS, MISSING_NUMBERS
from opscorrect.io.tables import combine_categories, rename_categories, to_categorical, to_numeric
from opscorrect.keys import CROP_ROW, ROLES

RESERVED = (*ROLES, "env", "is_control", "split", "qc_reason", "reason", "two_genes", "fits_statistics", CROP_ROW)
TEXT_ROLES = ("plate", "well", "tile", "gene", "second_gene", "guide", "image", "well_row", "uid")
MAX_MEASUREMENT_COUNT = 64
_MORPHOLOGY_NAME = re.compile(
    r"(cells?|nucle(us|i)|cytoplasm|cytosol)_(?!.*(class|stage|barcode|type|line|uid|id$|treatment|condition))"
)
_IMAGE_LOCATOR_NAME = re.compile(r"global_[xy]$|(image_)?(frame|series|channel)_")
_GROUPED_INTEGER = re.compile(r"\d{1,3}([,.\s]\d{3})+")
_TRUE_VALUES = ("true", "1", "1.0", "yes", "y", "t")
_FALSE_VALUES = ("false", "0", "0.0", "no", "n", "f")


@dataclass(frozen=True)
class Roles:
    """A table's layout, and the column that has each role."""

    layout: Layout
    columns: dict[str, str]

    @classmethod
    def from_columns(cls, names: Collection[str], chosen: Mapping[str, str], layout_name: str | None = None) -> "Roles":
        """Assign the roles by the columns' names.

        Parameters
        ----------
        names
            The table's columns.
        chosen
            The user's `--column`. A choice that this table lacks leaves its role empty.
        layout_name
            The user's `--layout`. Unless it names a layout of tables, the layout is detected.

        Returns
        -------
        The layout and the roles that the table has.
        """
        index = index_column_names(names)
        layout = get_layout(layout_name) or _detect_layout(index)
        columns = {role: index.get(name, index.get(normalize_column_name(name), "")) for role, name in chosen.items()}
        for candidate_layout in (layout, GENERIC):
            for y_name, x_name in candidate_layout.centers:
                if y_name in index and x_name in index:
                    columns = {"y": index[y_name], "x": index[x_name]} | columns
            for role, candidates in candidate_layout.columns.items():
                matches = [index[name] for name in candidates if name in index and index[name] not in columns.values()]
                if matches:
                    columns.setdefault(role, matches[0])
        return cls(layout, {role: name for role, name in columns.items() if name})

    @property
    def has_centers(self) -> bool:
        return {"y", "x"} <= self.columns.keys()

    @property
    def text_columns(self) -> list[str]:
        return [self.columns[role] for role in TEXT_ROLES if role in self.columns]

    def select_columns(self, names: list[str], required_names: Collection[str]) -> list[str]:
        """Select all of `names` but the morphology features of a wide table, which would fill the memory."""
        features = {
            name
            for name in self._filter_optional_columns(names, required_names)
            if _MORPHOLOGY_NAME.match(normalize_column_name(name))
        }
        return [name for name in names if len(features) <= MAX_MEASUREMENT_COUNT or name not in features]

    def apply(self, table: pd.DataFrame, required_names: Collection[str], origin: object) -> pd.DataFrame:
        """Rename and convert the columns that have a role.

        Parameters
        ----------
        table
            The table, with normalized dtypes.
        required_names
            Columns to keep even if the table has more than `MAX_MEASUREMENT_COUNT` columns of floats.
        origin
            The table's path, for error messages.

        Returns
        -------
        The roles under their own names, followed by the other columns under names from `make_safe_name`.

        Raises
        ------
        InputError
            If a center or a label is not a number.
        """
        columns = self._convert_roles(table, origin)
        converted_names = {self.columns.get(role) for role in columns}
        other_names = [name for name in table if name not in converted_names]
        optional_names = self._filter_optional_columns(other_names, required_names)
        measurements = {name for name in optional_names if table[name].dtype.kind == "f"}
        for name in other_names:
            if len(measurements) <= MAX_MEASUREMENT_COUNT or name not in measurements:
                safe_name = make_safe_name(name)
                while safe_name in columns or (safe_name != name and safe_name in table):
                    safe_name = f"table_{safe_name}"
                columns[safe_name] = table[name]
        return pd.DataFrame(columns, index=table.index)

    def _filter_optional_columns(self, names: list[str], required_names: Collection[str]) -> list[str]:
        required = {normalize_column_name(name) for name in (*self.columns.values(), *required_names)}
        normalized_names = zip(names, map(normalize_column_name, names), strict=True)
        return [name for name, key in normalized_names if key not in required and not _IMAGE_LOCATOR_NAME.match(key)]

    def _convert_roles(self, table: pd.DataFrame, origin: object) -> dict[str, pd.Series | np.ndarray]:
        inputs = {role: table[name] for role, name in self.columns.items()}
        columns = {role: to_categorical(inputs[role]) for role in TEXT_ROLES if role in inputs and role in ROLES}
        if "well" not in columns and {"well_row", "well_column"} <= inputs.keys():
            columns["well"] = _combine_row_and_column(inputs["well_row"], inputs["well_column"])
        for role in columns.keys() & LOCATION_KEYS.keys():
            columns[role] = rename_categories(columns[role], _clean_location_name)
        if "guide" in columns:
            columns["guide"] = _mask_missing_markers(columns["guide"])
        for axis in "yx" if self.has_centers else "":
            columns[axis] = to_numeric(inputs[axis], f"Column {self.columns[axis]} of {origin}")
            if (shift_name := self.columns.get(f"{axis}_shift")) is not None:
                shift = to_numeric(table[shift_name], f"Column {shift_name} of {origin}")
                columns[axis] = columns[axis] + np.nan_to_num(shift)
        labels = _parse_labels(inputs, origin)
        if labels is not None:
            columns["label"] = labels
        if "gene" in columns or "ambiguous_barcode" in inputs:
            columns["two_genes"] = _mark_two_genes(columns.get("gene"), inputs, table.index)
        if "image_number" in inputs:
            columns["image_number"] = inputs["image_number"]
        return columns


def get_layout(name: str | None) -> Layout | None:
    """Return the layout of tables that `--layout` names, if it names one."""
    return next((layout for layout in LAYOUTS if layout.option_value == name), None)


def _detect_layout(names: Collection[str]) -> Layout:
    matches = (layout for layout in LAYOUTS for signature in layout.signature if all(n in names for n in signature))
    return next(matches, GENERIC)


def index_column_names(names: Collection[str]) -> dict[str, str]:
    """Map each name, and each normalized name, to its column. An exact name wins, and then the first."""
    return {normalize_column_name(name): name for name in reversed(list(names))} | {name: name for name in names}


def make_safe_name(name: str) -> str:
    """Return a column name that is not reserved, and that HDF5 accepts."""
    return f"table_{name}" if name in (*RESERVED, "_index", ".") else name.replace("/", "_")


def parse_flags(column: pd.Series) -> pd.Series:
    """Convert true, yes, 1 and their opposites, in any letter case, to booleans. Other values become missing."""
    text = rename_categories(to_categorical(column), normalize_column_name)
    return text.isin(_TRUE_VALUES).astype("boolean").where(text.isin(_TRUE_VALUES + _FALSE_VALUES))


def _mask_missing_markers(column: pd.Series) -> pd.Series:
    return rename_categories(to_categorical(column), lambda name: None if name.lower() in MISSING_NUMBERS else name)


def _clean_location_name(name: str) -> str | None:
    return None if name in MISSING_MARKERS else re.sub(r"^(\d+)[.,]0+$", r"\1", name)


def _combine_row_and_column(rows: pd.Series, columns: pd.Series) -> pd.Series:
    """Name each well. Numbered rows become r2c3, since row 1 of column 11 and row 11 of column 1 must differ."""
    prefixes = rename_categories(to_categorical(rows), lambda row: f"r{row}c" if row.isdecimal() else row)
    return combine_categories([prefixes, to_categorical(columns)], "")


def _parse_labels(inputs: dict[str, pd.Series], origin: object) -> np.ndarray | None:
    """Return whole numbers, with -1 where there is none; or None if the column holds other ids."""
    if "label" in inputs:
        label = inputs["label"]
    elif "uid" in inputs:
        label = inputs["uid"].astype(object).str.extract(r"(\d+)$")[0]
    else:
        return None
    if label.dtype == "category":
        label = rename_categories(_mask_missing_markers(label), _remove_group_separators).astype(object)
    numbers = pd.to_numeric(label, errors="coerce")
    is_valid = ((numbers % 1 == 0) & (numbers >= 0) & (numbers < 2**63)).to_numpy(bool)
    is_invalid = ~is_valid & label.notna().to_numpy() & (numbers != -1).to_numpy()
    if not is_invalid.any():
        return np.where(is_valid, numbers.fillna(0), -1).astype(np.int64)
    if "label" in inputs and is_valid.sum() > is_invalid.sum():
        raise InputError(
            f"Column {inputs['label'].name} of {origin} holds the cells' labels, but {label[is_invalid].iloc[0]} is "
            "not a whole number. Correct it, or name another column with --column label=NAME."
        )
    return None


def _remove_group_separators(text: str) -> str:
    return re.sub(r"\D", "", text) if _GROUPED_INTEGER.fullmatch(text) else text


def _mark_two_genes(gene: pd.Series | None, inputs: dict[str, pd.Series], index: pd.Index) -> pd.Series:
    has_two_genes = pd.Series(False, index=index)
    if gene is not None and "single_gene" in inputs:
        has_two_genes = gene.notna() & ~parse_flags(inputs["single_gene"]).fillna(True).astype(bool)
    elif gene is not None and "second_gene" in inputs:
        second = _mask_missing_markers(inputs["second_gene"])
        has_two_genes = gene.notna() & second.notna() & (second.cat.set_categories(gene.cat.categories) != gene)
    if "ambiguous_barcode" in inputs:
        has_two_genes |= parse_flags(inputs["ambiguous_barcode"]).fillna(False).astype(bool)
    return has_two_genes


def match_column(table: pd.DataFrame, name: str, aliases: Mapping[str, str]) -> str | None:
    """Return the column that `name` denotes, as a role or as the user's table spelled it, in any letter case."""
    if name in table:
        return name
    index = {normalize_column_name(column): column for column in table}
    index |= {normalize_column_name(original): role for role, original in aliases.items() if role in table}
    return index.get(normalize_column_name(name), index.get(normalize_column_name(make_safe_name(name))))


def find_column(table: pd.DataFrame, name: str, aliases: Mapping[str, str], option: str) -> str:
    """Return the column that `option` names, as `match_column` does, or raise `InputError`."""
    column = match_column(table, name, aliases)
    if column is None:
        raise InputError(
            f"{option} names the column {name}, which the cells lack. Use one of {format_names(table, 30)}."
        )
    return column
