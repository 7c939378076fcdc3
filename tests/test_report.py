"""The report, as a reviewer meets it."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlparse
from urllib.request import url2pathname

import pandas as pd
import pytest
from conftest import CHROMIUM, cli, write_classes

from moecl_nb.report import findings, pages
from moecl_nb.study.claims import CLAIMS, Effect
from moecl_nb.study.notebook import Study
from moecl_nb.study.published import NUMBERS, PRINTED
from moecl_nb.study.verdicts import Comparison


def judged(out, profile, effect, seeds=3):
    study = Study("05-ablations", profile, out=out)
    study.table("weights", pd.DataFrame({"last": [70.0]}), "Accuracy.")
    study.claim("md helps", [Comparison("a stream", Effect(*effect), 2.1, seeds)], "table-weights")
    pages.write(out)
    return pd.read_csv(out / "tables/claims.csv", index_col="claim").loc[CLAIMS["md helps"].text]


def test_stored_verdicts_stand_beside_the_demos_own_and_do_not_pile_up(tmp_path, monkeypatch):
    judged(tmp_path / "large", "laptop", (2.5, 2, 3))
    monkeypatch.setattr(findings, "SHIPPED", tmp_path / "large/tables/comparisons.csv")
    row = judged(tmp_path / "demo", "demo", (-4, -5, -3), seeds=1)
    assert (row.verdict, row.ours, row["stored verdict"], row["stored size"], row["stored ours"]) == (
        *("cannot be judged", -4),
        *("holds", "reached", 2.5),
    )
    assert row["rests on"] == "laptop, 3 seeds, stored"
    assert "used 8 x 8 digits" in (tmp_path / "demo/index.html").read_text("utf-8").split("Main findings")[0]
    assert judged(tmp_path / "again", "laptop", (2.5, 2, 3))["stored verdict"] == "not run"
    monkeypatch.setattr(findings, "SHIPPED", tmp_path / "demo/tables/comparisons.csv")
    assert judged(tmp_path / "third", "laptop", (1, 0.5, 1.5))["stored ours"] == -4


@pytest.mark.parametrize(("profile", "verdict"), [("laptop", "holds"), ("demo", "cannot be judged")])
def test_a_verdict_that_0_2_0_filed_is_kept(profile, verdict, tmp_path):
    study = Study("05-ablations", profile, out=tmp_path)
    ours = "+2.69 [+1.96, +3.39] points (cifar100 10)"
    study._file("md helps", kind="claim", verdict="holds", ours=ours, profile=profile)
    pages.write(tmp_path)
    (row,) = pd.read_csv(tmp_path / "tables/claims.csv").query("verdict != 'not run'").itertuples()
    assert (row.ours, row.low, row.high, row.case, row.verdict) == (2.69, 1.96, 3.39, "cifar100 10", verdict)


def test_the_printed_tables_agree_with_the_numbers_that_we_compute_with():
    header, *rows = PRINTED["Table 1"]["rows"]
    names = {"Ours": "moe-released", "CLIP Zero-shot": "zero-shot", "UCIR": "UCIR", "DyTox": "DyTox"}
    for method, *cells in rows[:-1]:
        for column, cell in zip(header[1:], cells, strict=True):
            data, steps, metric = re.fullmatch(r"(.+), (\d+) steps: (\w+)", column).groups()
            stream = f"{'cifar100' if 'CIFAR' in data else 'tiny-imagenet'} {steps}"
            assert NUMBERS[stream][names.get(method, method.lower())][metric.lower()] == float(cell)
    assert all(len({len(row) for row in table["rows"]}) == 1 or table["absent"] for table in PRINTED.values())


@pytest.fixture(scope="module")
def report(tmp_path_factory, tiny_clip):
    """Of a folder's stream, a stand-in, a missing dataset and stored runs, with a notebook that has equations."""
    root = tmp_path_factory.mktemp("a private place")
    for split in ("train", "test"):
        write_classes(root / "colours" / split, ["red", "green", "blue", "white"], 6)
    (root / "data").mkdir()
    settings = {"backbone": tiny_clip, "iterations": 4, "methods": "paper", "stream": root / "colours"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOECL_CACHE", str(root / "cache"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        arguments = "method", "cil", "published-numbers", "--out", root / "report", "--data", root / "data"
        result = cli("reproduce", *arguments, **settings, streams=f"{root / 'colours'}, imagenet-r")
    assert result.returncode == 1 and result.stderr.count("\n- ") == 1, result.stderr
    return root / "report"


def test_no_page_holds_a_local_path(report, tiny_clip):
    files = [*report.glob("*.*[dl]"), *report.glob("notebooks/*")]
    places = [report.parent, Path(tiny_clip).parent, Path(pages.__file__).parents[2]]
    assert len(files) == 8 and "colours" in (report / "index.html").read_text("utf-8")
    assert [(file.name, place) for file in files for place in places if str(place) in file.read_text("utf-8")] == []


def test_numbers_in_a_csv_are_numbers(report):
    for file in report.glob("tables/*.csv"):
        cells = pd.read_csv(file, dtype=str).stack().dropna()
        assert not cells[cells.str.match(r"'[-+]?\d")].tolist(), file.name
    assert pd.read_csv(report / "tables/claims.csv")[["quoted", "ours", "low", "high"]].dtypes.eq(float).all()


@pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on the PATH")
@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1366, "light")])
def test_it_reads_offline_in_a_browser_and_every_link_leads_somewhere(report, width, scheme):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        window = {"viewport": {"width": width, "height": 768}, "color_scheme": scheme, "offline": True}
        page, failed = browser.new_page(**window), []
        page.on("requestfailed", lambda request: failed.append(request.url))
        links, ids, waiting = set(), {}, [(report / "index.html").as_uri()]
        while waiting:
            page.goto(address := waiting.pop())
            page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)"), address
            colours = page.evaluate(
                "(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))"
            )
            ink, paper = (sum(json.loads(f"[{colour[4:-1]}]")) for colour in colours)
            assert (ink - paper if scheme == "dark" else paper - ink) > 500
            ids[address] = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
            links |= set(page.evaluate("[...document.links].map(link => link.href)"))
            waiting = [url for url in {urldefrag(link).url for link in links} - set(ids) if url.endswith(".html")]
        assert len(ids) == 4 and not failed
        for url, fragment in map(urldefrag, links):
            assert url.startswith("file:") and Path(url2pathname(urlparse(url).path)).is_file(), url
            assert not fragment or ids[url].count(unquote(fragment)) == 1, fragment

        page.goto((report / "index.html").as_uri())
        page.locator("#claim-cil-zero-shot td[data-label] a").click()
        assert page.evaluate("document.querySelector(':target').id") == "table-cil"
        page.locator("#table-cil").get_by_text("Claim: Beats zero-shot").click()
        assert page.evaluate("document.querySelector(':target').id") == "claim-cil-zero-shot"
        page.locator("#paper-table-17 summary b").click()
        entity = page.locator("#paper-table-17").inner_text()
        assert all(words in entity for words in ("83.81", "was not run", "moecl-nb reproduce breeds --profile paper"))
