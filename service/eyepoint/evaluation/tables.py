"""Markdown tables, which are readable in a terminal and can be pasted into the docs."""

from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table with left-aligned columns. Each row must be as long as `header`."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    column_widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in column_widths])
    padded_lines = (map(str.ljust, line, column_widths, strict=True) for line in lines)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in padded_lines)
