"""Remove from a built site what Quarto has no option to leave out: CDN scripts, and import lines in the search index.

python -m tools.finish_site _docs
"""

import json
import re
import sys
from pathlib import Path

# Quarto adds require.js and jQuery to each page with an HTML output, such as a DataFrame. No output here uses them.
_WIDGET_SCRIPT = re.compile(
    r"""<script src="https://[^"]*/(?:require|jquery)\.min\.js"[^>]*></script>"""
    r"""|<script type="application/javascript">define\('jquery'.*?</script>"""
)
_IMPORT_STATEMENT = re.compile(
    r"^[ \t]*(?:from [\w.]+ import (?:\([^)]*\)|.+)|import [\w.]+(?: as \w+)?)$\n?", re.MULTILINE
)


def finish_site(site: Path) -> None:
    "Rewrite the HTML files and search.json under `site` in place."
    for path in site.rglob("*.html"):
        path.write_text(_WIDGET_SCRIPT.sub("", path.read_text(encoding="utf-8")), encoding="utf-8")
    index_path = site / "search.json"
    entries = json.loads(index_path.read_text(encoding="utf-8"))
    for entry in entries:
        entry["text"] = _IMPORT_STATEMENT.sub("", entry["text"])
    index_path.write_text(json.dumps(entries), encoding="utf-8")


if __name__ == "__main__":
    finish_site(Path(sys.argv[1]))
