"""The Python examples of the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


def sections(page):
    """The code under each heading of a page, after the code above the first heading."""
    top, *parts = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.M)
    return {part.partition("\n")[0]: "\n".join(examples(top + part)) for part in parts}


def run_section(page, heading):
    """Run a section's code, and give its variables."""
    namespace = {"__name__": "example"}
    exec(compile(sections(page)[heading], f"{page}, {heading}", "exec"), namespace)
    return namespace
