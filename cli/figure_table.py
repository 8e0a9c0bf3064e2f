"""Prints a table of figures."""

from collections.abc import Sequence


def print_figures(rows: Sequence[Sequence[str]]) -> None:
    """The first row holds the headings, and the first column the labels."""
    from rich.console import Console
    from rich.table import Column, Table

    (corner, *headings), *body = rows
    columns = [Column(heading, justify="right", overflow="fold") for heading in headings]
    table = Table(corner, *columns, box=None, pad_edge=False)
    for row in body:
        table.add_row(*row)
    Console(markup=False, emoji=False).print(table)
