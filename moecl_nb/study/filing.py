"""Filing a notebook's tables, figures, verdicts and answer for the report."""

import io
import json
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML, SVG, Image
from matplotlib.figure import Figure

from moecl_nb.study import captions, text
from moecl_nb.study.claims import CLAIMS
from moecl_nb.study.report_folder import report_folder
from moecl_nb.study.verdicts import Comparison, Finding


class Filing:
    """`runs` is whatever a table or figure was made from (see `captions.sources`), and its caption names just that."""

    def __init__(self, name: str, profile: str, out: str | Path) -> None:
        self.name, self.profile, self.out = name, profile, Path(out)
        self._folder = report_folder(self.out, among_notebooks=True)
        self.entries: dict[str, dict[str, Any]] = {}

    def table(self, name: str, table: pd.DataFrame, caption: str, of: Sequence[str] = (), runs: Any = None) -> Any:
        """Write CSV and LaTeX. `of` names the paper's tables or figures that this one answers.

        A table from `tables`, `per_seed` or `remember` knows its own runs.
        """
        shown, setup = text.readable(table), captions.setup(table if runs is None else runs)
        caption, cells = _captioned(caption, setup), {"columns": list(shown), "rows": shown.to_numpy().tolist()}
        self._folder.write(f"tables/{name}.csv", text.csv(table.assign(setup=setup)).encode())
        self._folder.write(f"tables/{name}.tex", text.latex(shown, caption).encode())
        self._file(f"table-{name}", name=name, kind="table", caption=caption, of=list(of), **cells)
        return text.styled(shown, caption)

    def figure(self, name: str, figure: Figure, caption: str, of: Sequence[str] = (), runs: Any = None) -> Any:
        """Write PNG and PDF, with the profile, backbone and data in the margin."""
        setup, below = captions.setup(runs), -0.06 / figure.get_figheight()
        margin = figure.text(1, below, textwrap.fill(setup, 120), ha="right", va="top", size=7, color="0.4")
        margin.set_parse_math(False)
        for kind, metadata in {"pdf": {"CreationDate": None}, "png": None}.items():
            figure.savefig(file := io.BytesIO(), format=kind, dpi=130, bbox_inches="tight", metadata=metadata)
            self._folder.write(f"figures/{name}.{kind}", file.getvalue())
        margin.remove()  # the same figure may be filed again
        self._file(f"figure-{name}", name=name, kind="figure", caption=_captioned(caption, setup), of=list(of))
        return Image(file.getvalue(), width=int(85 * figure.get_figwidth()))

    def drawing(self, name: str, caption: str, of: Sequence[str] = ()) -> Any:
        """File an SVG that ships in `drawings/`, with its renderings as PNG and PDF."""
        svg = Path(__file__).with_name("drawings") / f"{name}.svg"
        for file in map(svg.with_suffix, (".svg", ".png", ".pdf")):
            self._folder.write(f"figures/{file.name}", file.read_bytes())
        self._file(f"figure-{name}", name=name, kind="figure", caption=caption, of=list(of))
        return SVG(svg.read_bytes())

    def claim(self, key: str, comparisons: Iterable[Comparison], behind: str, stored_at: str = "") -> None:
        """Judge one of the paper's claims. `behind` is what shows the evidence, as "table-NAME" or "figure-NAME".

        Comparisons of shipped runs give the profile that they were `stored_at`.
        """
        finding = Finding(key, tuple(comparisons), behind, stored_at or self.profile, bool(stored_at))
        self._file(f"{key} by {behind}", kind="finding", rows=finding.rows())

    def note(self, claim: str, words: str, behind: str) -> None:
        """What is true by construction gets no verdict. It is shown under the same question as `claim`."""
        self._file(f"note on {behind}", kind="note", question=CLAIMS[claim].question, text=words, behind=behind)

    def reproduced(self, *sentences: str) -> None:
        """How published numbers came out, for the report's first screen."""
        self._file("reproduced", kind="reproduced", sentences=list(sentences))

    def not_run(self, of: Sequence[str], reason: str) -> None:
        self._file(f"not run: {reason}", kind="skipped", of=list(of), text=reason)

    def missing(self, what: str, error: Exception) -> None:
        print(f"Not run: {what}. {error}")
        self._file(f"missing {what}", kind="missing", text=f"{what}: {error}")

    def answer(self, *findings: str) -> Any:
        """The notebook's conclusion: its findings, then its verdicts."""
        filed = (Finding.of(entry["rows"]) for entry in self.entries.values() if entry["kind"] == "finding")
        verdicts = [*map(str, filed), *(entry["text"] for entry in self.entries.values() if entry["kind"] == "note")]
        self._file("answer", kind="answer", findings=list(findings))
        return HTML(text.bullets([*findings, *verdicts, f"{text.versions()}."]))

    def _file(self, key: str, **entry: Any) -> None:
        self.entries[key] = entry
        self._folder.write(f"entries/{self.name}.json", json.dumps(self.entries, indent=1).encode())


def _captioned(caption: str, setup: str) -> str:
    return f"{caption} [{setup}]" if setup else caption
