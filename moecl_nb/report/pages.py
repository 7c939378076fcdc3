"""The report: one folder that opens offline, built from what the notebooks filed."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from moecl_nb.ownership import OwnedFolder
from moecl_nb.report import notebooks
from moecl_nb.study import text
from moecl_nb.study.claims import CLAIMS, RULE
from moecl_nb.study.published import ITEMS
from moecl_nb.study.report_folder import report_folder

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["cell"] = lambda cell: re.sub(r"([\\|*_`\[\]])", r"\\\1", str(cell))  # Markdown's own characters


def filed_by(notebook: str, folder: OwnedFolder) -> dict[str, Any]:
    entry = folder.listed().get(f"entries/{notebook}.json")
    return json.loads(file.read_bytes()) if entry and (file := folder.root / entry.path).exists() else {}


def write(out: Path) -> None:
    """index.html, and gallery.md: the same results as a page that a git host renders."""
    with (folder := report_folder(out)).open() as listed:
        names = sorted(Path(name).stem for name in listed if name.startswith("entries/"))
        _write_pages({name: entries for name in names if (entries := filed_by(name, folder))}, folder)


def _write_pages(filed: dict[str, dict[str, Any]], folder: OwnedFolder) -> None:
    entries = [entry for own in filed.values() for entry in own.values()]
    titles = {path.stem: notebooks.title(path) for path in notebooks.find([])}
    claims = _claims(filed)
    folder.write("tables/claims.csv", text.csv(pd.DataFrame(claims)).encode())
    context = {
        "setups": sorted({entry["text"] for entry in entries if entry["kind"] == "setup"}),
        "problems": sorted({entry["text"] for entry in entries if entry["kind"] in ("missing", "failed")}),
        "claims": claims,
        "rule": RULE,
        "link": folder.find,
        "items": _items(entries, filed),
        "sections": [(name, titles.get(name, name), own) for name, own in filed.items()],
    }
    for page in ("index.html", "gallery.md"):
        folder.write(page, TEMPLATES.get_template(page).render(context).encode())


def _claims(filed: dict[str, dict[str, Any]]) -> list[dict[str, str]]:
    rows = []
    for key, claim in CLAIMS.items():
        entry = filed.get(claim.notebook, {}).get(key, {})
        verdict = {"verdict": entry.get("verdict", "not run"), "profile": entry.get("profile", "")}
        notebook = claim.notebook if claim.notebook in filed else ""
        rows.append(
            {
                "claim": claim.text,
                "quoted": claim.published,
                "ours": entry.get("ours", ""),
                **verdict,
                "notebook": notebook,
            }
        )
    return rows


def _items(
    entries: list[dict[str, Any]], filed: dict[str, dict[str, Any]]
) -> list[tuple[str, list[dict[str, Any]], list[str]]]:
    """For each of the paper's tables and figures: ours, and the reasons for whatever did not run."""
    makers = {item: path.stem for path in notebooks.find([]) for item in notebooks.items_made(path)}
    rows = []
    for item in ITEMS:
        about = [entry for entry in entries if item in entry.get("of", [])]
        reasons = [entry["text"] for entry in about if entry["kind"] == "skipped"]
        if not about:
            reasons = [
                f"The notebook {makers[item]} {'did not get that far' if makers[item] in filed else 'was not run'}."
            ]
        rows.append((item, [entry for entry in about if entry["kind"] != "skipped"], reasons))
    return rows


def write_notebook_page(notebook: Any, name: str, folder: OwnedFolder) -> None:
    """A notebook as a page that needs no network: its equations become MathML."""
    from latex2mathml.converter import convert
    from nbconvert import HTMLExporter

    def mathml(match: re.Match[str]) -> str:
        return convert(match[2], display="block" if match[1] == "$$" else "inline")

    notebook = copy.deepcopy(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"(\$\$?)(.+?)\1", mathml, cell.source, flags=re.DOTALL)
    body, _ = HTMLExporter(
        template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True, exclude_anchor_links=True
    ).from_notebook_node(notebook)
    page = TEMPLATES.get_template("notebook.html").render(title=name, body=body, link=folder.find)
    folder.write(f"notebooks/{name}.html", page.encode())
