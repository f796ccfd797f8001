"""Parses CSV and TSV files. pandas is not used because it shifts columns and merges rows without an error."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Literal

type Row = tuple[int, list[str]]
type FileOpener = Callable[[], AbstractContextManager[Iterable[str]]]
# Not a `type` statement, which HfArgumentParser does not resolve.
Quoting = Literal["auto", "rfc4180", "none"]

_HEADER_SEARCH_LINE_COUNT = 100
# Only a writer that quotes its fields produces a doubled quotation mark inside a quoted field.
_ESCAPED_TSV_FIELD = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)')

# The default of 128 KiB is less than a long document.
csv.field_size_limit(2**31 - 1)


def read_records(open_file: FileOpener, columns: list[str], delimiter: str, quoting: Quoting) -> Iterator[dict]:
    """Yield the `columns` of each row. The header can override `delimiter`, which the file extension implies."""
    with open_file() as file:
        table = _Table(open_file, list(islice(file, _HEADER_SEARCH_LINE_COUNT)), columns, delimiter)
    is_quoted = table.detect_quoting() if quoting == "auto" else quoting == "rfc4180"
    for _, fields in table.read_rows(is_quoted):
        yield {column: fields[index] for column, index in table.column_indices.items()}


def _trim_fields(fields: list[str]) -> list[str]:
    """Remove trailing empty fields."""
    return fields[: max((index + 1 for index, field in enumerate(fields) if field.strip()), default=0)]


class _Table:
    def __init__(self, open_file: FileOpener, first_lines: list[str], columns: list[str], default_delimiter: str):
        self.open_file = open_file
        self.header_line_number, self.delimiter, self.header = _find_header(first_lines, columns, default_delimiter)
        self.skips_spaces = f"{self.delimiter} " in first_lines[self.header_line_number - 1]
        self.has_quoted_header = '"' in first_lines[self.header_line_number - 1]
        names = [name.strip().casefold() for name in self.header]
        if duplicates := [column for column in columns if names.count(column.casefold()) > 1]:
            raise ValueError(f"line {self.header_line_number} has more than one column named {duplicates[0]!r}.")
        self.column_indices = {column: names.index(column.casefold()) for column in columns}

    def detect_quoting(self) -> bool:
        """Return whether quotation marks delimit fields: spreadsheets quote TSV fields, and most scripts do not."""
        try:
            merged_line_number = self._find_merged_rows()
        except ValueError as quoted_error:
            if not self._can_be_unquoted():
                raise
            try:
                for _ in self.read_rows(is_quoted=False):
                    pass
            except ValueError as unquoted_error:
                if str(unquoted_error) == str(quoted_error):
                    raise
                raise ValueError(f"{quoted_error} With --quoting none, {unquoted_error}") from None
            return False
        if merged_line_number is None:
            return True
        if len(self.header) == 1:
            # With one column, every line of a multi-line field resembles a row.
            if not self._can_be_unquoted():
                return True
        elif self._can_be_unquoted():
            return False
        raise ValueError(
            f"line {merged_line_number} opens a quoted field that spans lines which are also valid rows. Close the "
            "quotation mark, or pass --quoting rfc4180 (one multi-line field) or --quoting none (one row per line)."
        )

    def read_rows(self, is_quoted: bool) -> Iterator[Row]:
        """Yield each data row with its first line number, after checking its field count."""
        column_count = len(self.header)
        # An unquoted delimiter in a row whose last column is empty resembles a trailing delimiter.
        shortest_unfilled_row = longest_filled_row = None
        for line_number, fields, _ in self._parse_rows(is_quoted):
            values = _trim_fields(fields)
            if not values or (column_count > 1 and values == self.header):
                continue
            if len(fields) < column_count or len(values) > column_count:
                raise self._build_field_count_error(line_number, len(values) if fields[column_count:] else len(fields))
            size = (len(fields), line_number)
            if len(values) < column_count:
                shortest_unfilled_row = min(size, shortest_unfilled_row or size)
            elif longest_filled_row is None or len(fields) > longest_filled_row[0]:
                longest_filled_row = size
            yield line_number, fields
        if shortest_unfilled_row and longest_filled_row and longest_filled_row[0] > shortest_unfilled_row[0]:
            raise self._build_field_count_error(longest_filled_row[1], longest_filled_row[0])

    def _build_field_count_error(self, line_number: int, field_count: int) -> ValueError:
        advice = f" Quote any field that contains {self.delimiter!r}." if field_count > len(self.header) else ""
        return ValueError(
            f"line {line_number} has {field_count} field(s), but the header has {len(self.header)}.{advice}"
        )

    def _parse_rows(self, is_quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yield each row's first line number, fields and source lines."""
        source_lines, line_number = [], self.header_line_number + 1

        def record_lines(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                source_lines.append(line)
                yield line

        with self.open_file() as file:
            reader = csv.reader(
                record_lines(islice(file, self.header_line_number, None)),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
                skipinitialspace=self.skips_spaces,
                strict=True,
            )
            try:
                for fields in reader:
                    yield line_number, fields, source_lines
                    line_number += len(source_lines)
                    source_lines.clear()
            except csv.Error:
                raise ValueError(
                    f"line {line_number} has a quoted field that is not closed, or has text after its closing "
                    'quotation mark. Write a literal " as "" inside a quoted field, or pass --quoting none.'
                ) from None

    def _find_merged_rows(self) -> int | None:
        """Validate the file as quoted. If all multi-line rows could be merged rows, return the first's line number."""
        for _ in self.read_rows(is_quoted=True):
            pass
        first_line_number = None
        for line_number, _, source_lines in self._parse_rows(is_quoted=True):
            if len(source_lines) > 1:
                if any('""' in line for line in source_lines) or not all(map(self._is_complete_row, source_lines)):
                    return None
                first_line_number = first_line_number or line_number
        return first_line_number

    def _is_complete_row(self, line: str) -> bool:
        fields = line.split(self.delimiter)
        return not line.strip() or len(_trim_fields(fields)) <= len(self.header) <= len(fields)

    def _can_be_unquoted(self) -> bool:
        if self.delimiter != "\t" or self.has_quoted_header:
            return False
        with self.open_file() as file:
            return not any(map(_ESCAPED_TSV_FIELD.search, file))


def _find_header(lines: list[str], columns: list[str], default_delimiter: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and fields. Title rows may precede a multi-column header."""
    expected_names = {column.casefold() for column in columns}
    first_row, max_field_counts = None, dict.fromkeys(default_delimiter + ",;\t|", 0)
    for line_number, line in enumerate(lines, 1):
        candidates = {
            delimiter: _trim_fields(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for delimiter in max_field_counts
        }
        for delimiter, fields in candidates.items():
            # A preceding row that is as wide as this one would be data, not a title.
            is_widest = len(fields) > max_field_counts[delimiter]
            if is_widest and expected_names <= {field.strip().casefold() for field in fields}:
                return line_number, delimiter, fields
        if all(candidates.values()):
            first_row = first_row or max(candidates.values(), key=len)
            max_field_counts = {key: max(count, len(candidates[key])) for key, count in max_field_counts.items()}
    if first_row is None:
        raise ValueError("the file is empty.")
    raise ValueError(f"expected a header with the columns {columns}; the first row is {first_row}.")
