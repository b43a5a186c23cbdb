"""Modules import only from lower rows of the table in docs/architecture.md."""

import ast
import re

from tests.support import ROOT

PACKAGE = ROOT / "service" / "eyepoint"
SERVING_PARTS = {"server", "client", "locator", "pipeline"}
OFFLINE_PARTS = {"training", "evaluation", "papers", "datasets"}


def read_layer_rows():
    page = (ROOT / "docs" / "architecture.md").read_text()
    table = page.partition("| Part | Job |")[2].partition("\n\n")[0]
    return [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]


def iter_imports():
    """Yield (importer, imported) for each import between two top-level parts of the package."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *inner in ((prefix + alias.name).split(".") for alias in node.names):
                    if package == "eyepoint" and inner and inner[0] != part:
                        yield part, inner[0]


def test_table_lists_every_part():
    parts = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("_")} - {"py"}
    assert sorted(part for row in read_layer_rows() for part in row) == sorted(parts)


def test_each_part_imports_only_lower_rows():
    depth = {part: index for index, row in enumerate(read_layer_rows()) for part in row}
    import_pairs = [
        (a, b) for a, b in iter_imports() if not (a.startswith("_") or b.startswith("_"))
    ]
    assert len(import_pairs) > 100
    assert [(a, b) for a, b in import_pairs if depth[a] >= depth[b]] == []
    assert [(a, b) for a, b in import_pairs if a in SERVING_PARTS and b in OFFLINE_PARTS] == []
