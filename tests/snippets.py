"""Running the Python blocks of a Markdown page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_examples(page):
    """The names that the page's blocks define. Fragments are marked `py`, and are skipped."""
    scope = {"__name__": "example"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(block, scope)
    return scope
