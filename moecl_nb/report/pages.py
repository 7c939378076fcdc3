"""The report: one folder that opens offline, built from what the notebooks filed."""

import copy
import io
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from moecl_nb.ownership import OwnedFolder
from moecl_nb.report import findings, notebooks
from moecl_nb.study import text
from moecl_nb.study.published import ITEMS, PRINTED
from moecl_nb.study.report_folder import report_folder
from moecl_nb.study.verdicts import RULE, UNJUDGED, VERDICTS

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["cell"] = lambda cell: re.sub(r"([\\|*_`\[\]])", r"\\\1", str(cell))  # Markdown's own characters
TEMPLATES.filters["anchor"] = lambda words: re.sub(r"\W+", "-", words.lower()).strip("-")
WORDS = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
EFFECTS = (
    "Each claim about accuracy, at the scale that it rests on. A mark is one comparison, and the line is the 95% "
    "interval of the weakest. Quoted effects are at the paper's scale."
)
ON_DIGITS = (
    "CIFAR-100 was neither in the data folder nor downloaded, so this run used 8 x 8 digits. "
    "None of its own results can judge a claim: the verdicts below are stored ones."
)


def filed_by(notebook: str, folder: OwnedFolder) -> dict[str, Any]:
    entry = folder.listed().get(f"entries/{notebook}.json")
    return json.loads(file.read_bytes()) if entry and (file := folder.root / entry.path).exists() else {}


def write(out: Path) -> None:
    """index.html, and gallery.md: the same results as a page that a git host renders."""
    with (folder := report_folder(out)).open() as listed:
        names = sorted(Path(name).stem for name in listed if name.startswith("entries/"))
        _write_pages({name: entries for name in names if (entries := filed_by(name, folder))}, folder)


def _write_pages(filed: findings.Filed, folder: OwnedFolder) -> None:
    def of_kind(*kinds: str) -> dict[tuple[str, str], Any]:
        return {(by, key): entry for by, own in filed.items() for key, entry in own.items() if entry["kind"] in kinds}

    claims, titles = findings.standings(filed), {path.stem: notebooks.title(path) for path in notebooks.find([])}
    folder.write("tables/claims.csv", text.csv(findings.claims_table(claims)).encode())
    folder.write("tables/comparisons.csv", text.csv(findings.comparisons_table(claims)).encode())
    findings.figure(claims).savefig(picture := io.BytesIO(), format="png", dpi=180)
    folder.write("figures/effects.png", picture.getvalue())
    questions, backed = dict[str, list](), dict[str, list]()
    for row in claims:
        questions.setdefault(row.claim.question, []).append(row)
        for behind in {finding.behind for finding, notebook in row.findings.items() if notebook}:
            backed.setdefault(behind, []).append(row)
    context = {
        "was_run": list(_was_run(list(of_kind("setup").values()), claims)),
        "on_digits": ON_DIGITS * any(entry.get("digits") for entry in of_kind("setup").values()),
        "problems": sorted({entry["text"] for entry in of_kind("missing", "failed").values()}),
        "reproduced": [sentence for entry in of_kind("reproduced").values() for sentence in entry["sentences"]],
        "questions": questions,
        "tentative": [row for row in claims if (found := row.decisive) and found.judged and not found.firm],
        "headlines": ["tau helps", "md helps"],
        "verdicts": [*reversed(VERDICTS), UNJUDGED, "not run"],
        "notes": list(of_kind("note").values()),
        "backed": backed,
        "shown": {key for _, key in of_kind("table", "figure")},
        "executed": {name for name in filed if f"notebooks/{name}.html" in folder.listed()},
        "items": list(_items(filed)),
        "sections": [(name, titles.get(name, name), own) for name, own in filed.items()],
    }
    fixed = {"rule": RULE, "words": WORDS, "effects_caption": EFFECTS, "link": folder.find}
    for page in ("index.html", "gallery.md"):
        folder.write(page, TEMPLATES.get_template(page).render(context | fixed).encode())


def _was_run(setups: list[dict[str, Any]], claims: list[findings.Standing]) -> Iterator[str]:
    """This report's own runs, and then the stored ones that its verdicts rest on."""
    own = [c for row in claims for found in row.findings if not found.stored for c in found.comparisons]
    data = dict.fromkeys(name for c in own for name in re.findall(r"([^;,]+?) \((?:a sample|in full)\)", c.setup))
    for setup, profile in {entry["text"]: entry["text"].split()[0] for entry in setups}.items():
        count = sum(entry["text"] == setup for entry in setups)
        changes = setup.partition(": ")[2]
        yield f"{count} notebook{'s' * (count > 1)} at the {profile} profile: {WORDS['profiles'][profile]} ({changes})."
    if data:
        yield f"The data:{','.join(data)}."
    if profiles := dict.fromkeys(row.decisive.profile for row in claims if row.decisive and row.decisive.stored):
        larger = "; ".join(f"{name} ({WORDS['profiles'][name]})" for name in profiles)
        yield f"Verdicts that are marked as stored rest on our own earlier runs, at {larger}."


def _items(filed: findings.Filed) -> Iterator[dict[str, Any]]:
    """For each of the paper's tables and figures: its numbers, ours, and the reasons for whatever did not run."""
    makers = {item: path.stem for path in reversed(notebooks.find([])) for item in notebooks.items_made(path)}
    entries = [pair for own in filed.values() for pair in own.items()]
    for item in ITEMS:
        about, maker = {key: entry for key, entry in entries if item in entry.get("of", [])}, makers[item]
        reasons = [entry["text"] for entry in about.values() if entry["kind"] == "skipped"]
        if not about:
            reasons = [f"The notebook {maker} {'did not get that far' if maker in filed else 'was not run'}."]
        ours = [key for key, entry in about.items() if entry["kind"] != "skipped"]
        command = f"moecl-nb reproduce {maker[3:]} --profile paper"
        yield {"name": item, "ours": ours, "reasons": reasons, "command": command, **PRINTED.get(item, {})}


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
