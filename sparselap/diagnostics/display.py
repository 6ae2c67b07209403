"""These helpers show results in a terminal, in a notebook and as a plot.

rich and matplotlib are imported only when they are used.
"""

import io
import shutil
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from sparselap.frontend import arguments

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, RenderableType
    from rich.table import Table

_NOTEBOOK_COLUMNS = 100
_HTML = '<pre style="line-height: 1.3; white-space: pre; overflow-x: auto">{code}</pre>'


class Printable(ABC):
    """A `Printable` looks the same under `print`, at a prompt, in rich and in a notebook.

    `__rich__` wraps each string from the user's code in `Text`, so that none is read as markup.
    """

    @abstractmethod
    def __rich__(self) -> "RenderableType": ...

    def __repr__(self) -> str:
        text = self._recorded(shutil.get_terminal_size().columns).export_text()
        return "\n".join(line.rstrip() for line in text.splitlines())

    def _repr_html_(self) -> str:
        return self._recorded(_NOTEBOOK_COLUMNS).export_html(code_format=_HTML, inline_styles=True)

    def _recorded(self, columns: int) -> "Console":
        """Print to a hidden console that is `columns` wide, and return it for export."""
        from rich.console import Console

        console = Console(file=io.StringIO(), width=columns, record=True, force_jupyter=False)
        console.print(self)
        return console


def table(*columns: str) -> "Table":
    """Return an empty table without lines. A heading that starts with `>` is aligned right."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False)
    for column in columns:
        right = column.startswith(">")
        result.add_column(column.lstrip(">"), justify="right" if right else "left", no_wrap=True)
    return result


def amount(number: float, unit: str) -> str:
    """Format a number with three digits and an SI prefix: `amount(12345, "B")` is `12.3 kB`."""
    prefixes = {1e15: "P", 1e12: "T", 1e9: "G", 1e6: "M", 1e3: "k", 1: "", 1e-3: "m", 1e-6: "u"}
    if unit == "s":
        prefixes = {size: prefix for size, prefix in prefixes.items() if size <= 1}
    size = next((size for size in prefixes if number >= 0.9995 * size), 1)
    return f"{number / size:.3g} {prefixes[size]}{unit}"


def subplots(*args: int, **kwargs: Any) -> tuple["Figure", Any]:
    """Call `pyplot.subplots`, or raise an error that says how to install matplotlib."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise arguments.error(
            ImportError,
            "`plot` needs matplotlib. Run `pip install matplotlib`, or install sparselap with its "
            "`plot` extra.",
        ) from error
    return pyplot.subplots(*args, layout="constrained", **kwargs)
