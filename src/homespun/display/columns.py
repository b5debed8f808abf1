"""Plain tables, which stay one line to a row however narrow the terminal is."""

from collections.abc import Collection, Sequence

from homespun.display.terminal import escape_controls, print_result


def print_columns(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> None:
    """`right_aligned` has the indexes of the columns that hold numbers."""
    rows = [[escape_controls(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(width) if index in right_aligned else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print_result("  ".join(cells).rstrip())
