"""Tables as CSV, LaTeX and HTML. Class names are users' text, and stay text in each."""

import html
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

# What pandas does not escape. A bracket at the start of a row would be read as an argument of the line break.
_LATEX = {"[": "{[}", "<": "$<$", ">": "$>$", "±": r"$\pm$", "τ": r"$\tau$", "ζ": r"$\zeta$"}
_BENCHMARKS = {
    "cifar100": "CIFAR-100",
    "tiny-imagenet": "TinyImageNet",
    "imagenet-r": "ImageNet-R",
    "imagenet-a": "ImageNet-A",
    "cub200": "CUB-200",
    "entity13": "Entity-13",
    "entity30": "Entity-30",
    "xtail": "X-TAIL",
    "cifar100-sample": "20 classes of CIFAR-100",
    "xtail-sample": "X-TAIL sample",
    "tiny-entity": "TinyEntity",
    "flowers102": "Flowers-102",
    "stanford-cars": "Stanford Cars",
    "caltech101": "Caltech-101",
    "colorized-mnist": "Colorized MNIST",
}
_SETTINGS = {  # in this order
    r"tau_ub=1\.0, ": "",
    r"tau_ub=([\d.]+), (tau_lb=[\d.]+)": r"\2, unflagged at \1",
    r"tau_ub=": "τ of unflagged images=",
    r"tau_lb=": "τ=",
    r"\bzeta=": "ζ=",
    r"(?<=\w)=(\d+)\.0\b": r"=\1",
    r"(?<=\w)=": " = ",
}
_METRIC = re.compile(r"(quoted )?(avg|last|seen|unseen|all|transfer|average)")


def spelt_out(stream: str) -> str:
    """A stream in the reader's words: "cifar100 10" is "CIFAR-100, 10 steps", and a folder has its own name."""
    name, _, steps = str(stream).rpartition(" ")
    if Path(stream).is_dir() or not steps.isdigit():
        return _BENCHMARKS.get(stream, Path(stream).name)
    return f"{spelt_out(name)}, {steps} steps"


def in_words(settings: str) -> str:
    """Such as "τ = 0.8" for "tau_lb=0.8"."""
    for pattern, words in _SETTINGS.items():
        settings = re.sub(pattern, words, settings)
    return settings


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
    """Every cell as text, in the reader's words. A column "x sd" is joined to "x" as x ± sd."""

    def word(cell: Any) -> str:
        return "" if pd.isna(cell) else f"{cell:.2f}" if isinstance(cell, float) else str(cell)

    words = table.astype(object).map(word).rename(columns=str)
    for spread in [column for column in words if column.endswith(" sd")]:
        words[spread[:-3]] += words.pop(spread).map(lambda cell: cell and f" ± {cell}")
    for column, spell in {"stream": spelt_out, "variant": in_words}.items():
        if column in words:
            words[column] = words[column].map(spell)
    return words.rename(columns=lambda name: (m[1] or "") + m[2].title() if (m := _METRIC.fullmatch(name)) else name)


def latex(words: pd.DataFrame, caption: str) -> str:
    """Needs the booktabs package."""
    title = pd.DataFrame([caption]).style.hide().hide(axis=1).format(escape="latex").to_string().strip()
    style = words.style.hide().format(escape="latex").format_index(escape="latex", axis=1)
    return style.to_latex(caption=title, hrules=True).translate(str.maketrans(_LATEX))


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
