"""Running the Python blocks of a Markdown page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_examples(page, section=None):
    """Run the `python` blocks of a page, or of one section, and return the names that they define.

    Fragments are marked `py`, and are skipped.
    """
    text = (ROOT / page).read_text("utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    scope = {"__name__": "example"}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, scope)
    return scope
