"""Write README.md from the stored outputs of nbs/index.ipynb.

nbdev's own command needs Quarto and the address of a published site. These links lead to the notebooks instead.
"""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
IMAGE_PATH = "nbs/explained_forecast.png"
NOTICE = "<!-- Written by `make readme` from nbs/index.ipynb. -->"


def _render_cell(cell: dict[str, Any]) -> Iterator[str | bytes]:
    "Yield the Markdown blocks and PNG images of one notebook cell."
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        yield source
    elif source.startswith("#| hide"):
        return
    elif not source.startswith("#| echo: false"):
        yield f"```python\n{source}\n```"
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if output.get("name") == "stdout":
            yield "\n".join(f"> {line}" for line in "".join(output["text"]).splitlines())
        elif "image/png" in data:
            yield base64.b64decode("".join(data["image/png"]))
        elif "text/markdown" in data:
            yield "".join(data["text/markdown"])


def render_readme() -> tuple[str, bytes]:
    "Return the text of the README and the bytes of its one image."
    cells = json.loads((ROOT / "nbs/index.ipynb").read_text(encoding="utf-8"))["cells"]
    blocks = [block for cell in cells for block in _render_cell(cell)]
    (image,) = (block for block in blocks if isinstance(block, bytes))
    texts = [
        re.sub(r"\]\((?!\w+:|#)", "](nbs/", block)
        if isinstance(block, str)
        else f"![A forecast, and the components that pushed it up and down]({IMAGE_PATH})"
        for block in blocks
    ]
    return "\n\n".join([NOTICE, *texts]) + "\n", image


if __name__ == "__main__":
    text, image = render_readme()
    (ROOT / "README.md").write_text(text, encoding="utf-8")
    (ROOT / IMAGE_PATH).write_bytes(image)
