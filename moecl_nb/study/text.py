"""Tables as CSV, LaTeX and HTML. Class names are users' text, and stay text in each."""

import html
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import pandas as pd

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "τ": r"$\tau$",
    "ζ": r"$\zeta$",
}


def listed(value: Any) -> list[str]:
    return [item.strip() for item in str(value or "").split(",") if item.strip()]


def csv(table: pd.DataFrame, decimals: int = 4) -> str:
    """A spreadsheet runs a cell that starts like a formula, so such text gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell

    return (
        table.round(decimals).astype(object).map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n")
    )


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text. A column "x sd" is joined to "x" as x ± sd."""

    def word(cell: Any) -> str:
        return "" if pd.isna(cell) else f"{cell:.2f}" if isinstance(cell, float) else str(cell)

    words = table.astype(object).map(word).rename(columns=str)
    for spread in [column for column in words if column.endswith(" sd")]:
        words[spread[:-3]] += words.pop(spread).map(lambda cell: cell and f" ± {cell}")
    return words


def latex(words: pd.DataFrame, caption: str) -> str:
    """Needs the booktabs package."""
    escapes = str.maketrans(_LATEX)
    escaped = words.map(lambda cell: cell.translate(escapes)).rename(columns=lambda name: name.translate(escapes))
    return escaped.style.hide().to_latex(caption=caption.translate(escapes), hrules=True)


def styled(words: pd.DataFrame, caption: str) -> Any:
    """For a notebook, where MathJax must leave a dollar sign alone."""
    style = words.style.hide().format(escape="html").format_index(escape="html", axis=1)
    return style.set_caption(html.escape(caption)).set_table_attributes('class="tex2jax_ignore mathjax_ignore"')


def bullets(lines: Iterable[str]) -> str:
    return (
        "<ul class='tex2jax_ignore mathjax_ignore'>"
        + "".join(f"<li>{html.escape(line)}</li>" for line in lines)
        + "</ul>"
    )


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("moecl-nb", "torch", "open_clip_torch", "peft"))
