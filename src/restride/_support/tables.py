"""Tables of text, for a terminal and for a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """The columns in `numeric` are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: range

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows)]
        pads = [str.rjust if at in self.numeric else str.ljust for at in range(len(widths))]
        return "\n".join(
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths)).rstrip()
            for row in (self.header, *self.rows)
        )

    def html(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            sides = ["right" if at in self.numeric else "left" for at in range(len(row))]
            cells = [f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>' for side, cell in zip(sides, row)]
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        return f"<table><thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-6 else "0"


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
