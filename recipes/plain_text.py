"""Parses `.txt` files, which have either one text per line or hard-wrapped paragraphs."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Literal

TextUnit = Literal["auto", "line", "paragraph"]

_SAMPLE_LINE_COUNT = 10_000
_WRAP_WIDTHS = range(30, 133)
_MAX_WORD_LENGTH = 20
_MAX_MEAN_PARAGRAPH_LINE_COUNT = 50
_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’»」)\]]*\s*$")


def read_texts(lines: Iterator[str], text_unit: TextUnit) -> Iterator[str]:
    """Yield the non-empty lines or the unwrapped paragraphs, in file order."""
    sample = list(islice(lines, _SAMPLE_LINE_COUNT))
    has_blank_lines = bool(re.search(r"\n\s*\n", "".join(sample).strip()))
    if text_unit == "paragraph" or (text_unit == "auto" and _is_hard_wrapped(sample, has_blank_lines)):
        yield from _join_paragraphs(chain(sample, lines), has_blank_lines)
    else:
        yield from (line.removesuffix("\n") for line in chain(sample, lines) if line.strip())


def _join_paragraphs(lines: Iterable[str], has_blank_lines: bool) -> Iterator[str]:
    """In a file without blank lines, a paragraph ends at a line that ends a sentence."""
    paragraph = []
    for line in chain(map(str.strip, lines), [""]):
        if line:
            paragraph.append(line)
        if paragraph and (not line or (not has_blank_lines and _SENTENCE_END.search(line))):
            yield " ".join(paragraph)
            paragraph = []


def _is_hard_wrapped(lines: list[str], has_blank_lines: bool) -> bool:
    """Return whether most line breaks are in mid-sentence, where the next word would reach a common margin."""
    lines = [line.rstrip() for line in lines]
    line_pairs = [pair for pair in pairwise(lines) if all(pair)]
    if not line_pairs:
        return False
    # A percentile, because URLs and tables exceed the margin.
    width = sorted(len(line) for line, _ in line_pairs)[(len(line_pairs) - 1) * 9 // 10]
    wrapped_count = sum(
        len(line) + 1 + min(len(next_line.split()[0]), _MAX_WORD_LENGTH) > 0.85 * width
        for line, next_line in line_pairs
        if not _SENTENCE_END.search(line)
    )
    if width not in _WRAP_WIDTHS or wrapped_count <= len(line_pairs) / 2:
        return False
    # Unpunctuated texts of equal length also reach a common margin, but do not form paragraphs.
    paragraph_count = sum(1 for _ in _join_paragraphs(lines, has_blank_lines))
    return paragraph_count > max(1, len(lines) / _MAX_MEAN_PARAGRAPH_LINE_COUNT)
