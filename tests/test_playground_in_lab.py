"""Notebook 10 in real JupyterLab, started by `moecl-nb lab` on loopback and driven in Chromium."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress

import nbformat
import psutil
import pytest
from conftest import CHROMIUM, command

from moecl_nb.report import notebooks

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on the PATH")

WINDOW = {"width": 1366, "height": 768}
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
OFFLINE = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
OFFLINE += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
TABS = {
    "one_flagged_image": "Before training",
    "flagged_images": "Flagged images",
    "confidence": "Confidence",
    "one_test_image": "One test image",
}
EVERY = {"outcome", *TABS}
CHANGES = {  # a new value for each control, and the panels that it should change
    "τ": ("1", EVERY),
    "τ divides": ("the loss (Eq. 4)", EVERY - {"one_flagged_image"}),
    "τ applies to": ("all experts", {"outcome", "confidence", "one_test_image"}),
    "task": ("2", EVERY),
    "percentile": ("40", EVERY),
    "ζ": ("1", {"outcome", "one_test_image"}),
    "flagged image": ("8", {"one_flagged_image"}),
    "test image": ("5", {"one_test_image"}),
}


@contextmanager
def lab(scratch, **parameters):
    """The address of notebook 10, with these parameters, in a JupyterLab that shares no settings with the user's."""
    notebooks.copy_to(folder := scratch / "notebooks")
    notebook = notebooks.read(path := folder / "10-playground.ipynb")
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    nbformat.write(notebook, path)
    own = {f"JUPYTER_{kind}_DIR": str(scratch / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    (news := scratch / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension").mkdir(parents=True)
    (news / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
    root = ["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = command("lab", "--folder", folder, "--no-browser", "--port=0", *OFFLINE, *root)
    server = psutil.Popen(arguments, env=os.environ | own, stdin=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 180
        while not list(scratch.glob("RUNTIME/jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        about = json.loads(next(scratch.glob("RUNTIME/jpserver-*.json")).read_bytes())
        yield f"{about['url']}lab/tree/{path.name}?token={about['token']}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


@contextmanager
def running(address):
    """A page on which all cells have run, as far as the playground."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(viewport=WINDOW)
        page.set_default_timeout(60_000)
        page.goto(address)
        page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()
        page.locator("li", has_text="for all experts, accuracy is").first.wait_for(state="attached", timeout=180_000)
        page.locator(".playground").evaluate("box => box.scrollIntoView({block: 'center'})")
        yield page


class Player:
    def __init__(self, page):
        self.page, self.box = page, page.locator(".playground")
        self.box.locator(".playground-status").evaluate(
            "status => new MutationObserver(() => window.said?.push(status.innerText.trim()))"
            ".observe(status, {childList: true, subtree: true})"
        )

    @contextmanager
    def until_ready(self):
        self.page.evaluate("window.said = []")
        yield
        self.page.wait_for_function("said.length > 1 && /Ready|Error/.test(said.at(-1))")
        assert self.page.evaluate("said.at(-1)") == "Ready."

    def control(self, name):
        return self.box.locator(f".widget-inline-hbox:has(> label:text-is('{name}'))")

    def set(self, name, value):
        with self.until_ready():
            if (menu := self.control(name).locator("select")).count():
                menu.select_option(label=value)
            else:
                (readout := self.control(name).locator(".widget-readout")).fill(value)
                readout.press("Enter")

    def press(self, name):
        with self.until_ready():
            self.box.get_by_text(name, exact=True).click()

    def picture(self, panel):
        """A tab's is taken without its title, which may only repeat a control's value."""
        return self.box.locator(f".playground-{panel}").evaluate(
            "async (image, top) => { await image.decode(); const canvas = document.createElement('canvas');"
            "[canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];"
            "canvas.getContext('2d').drawImage(image, 0, -top); return canvas.toDataURL() }",
            20 * (panel in TABS),
        )

    def pictures(self):
        """Each panel, beginning with the two that are on show."""
        shown = self.box.locator(".lm-mod-current").inner_text().strip()
        seen = {"outcome": self.picture("outcome")}
        for panel in sorted(TABS, key=lambda panel: TABS[panel] != shown):
            if TABS[panel] != shown:
                self.press(TABS[panel])
            seen[panel] = self.picture(panel)
        return seen


def differing(pictures, others):
    return {panel for panel, picture in pictures.items() if picture != others[panel]}


def test_each_control_changes_its_panels_and_going_back_restores_them(tmp_path):
    """On real CLIP, since with random weights one expert wins every image whatever the controls say."""
    settings = {"tau_lb": 0.2, "stop_after": 3, "shots": 10, "iterations": 20, "device": "cpu", "precision": "float32"}
    with lab(tmp_path, stream="digits 5", settings=settings, seeds=2) as address, running(address) as page:
        player, pane = Player(page), page.locator(".jp-WindowedPanel-outer").bounding_box()
        box = player.box.bounding_box()
        assert pane["y"] <= box["y"] and box["y"] + box["height"] <= pane["y"] + pane["height"]
        parts = player.box.locator(".widget-hbox, .widget-label, button, .lm-TabBar-tabLabel")
        assert not parts.evaluate_all("all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)")

        first = player.pictures()
        for name, (value, expected) in CHANGES.items():
            player.set(name, value)
            assert differing(moved := player.pictures(), first) == expected, name
            if name == "τ":
                player.set(name, "0.8")
                assert differing(player.pictures(), moved) == EVERY
                player.set(name, "0.2")
                assert not differing(player.pictures(), first)
            player.press("Reset")
            assert not differing({panel: player.picture(panel) for panel in ("outcome", "one_flagged_image")}, first)

        # While τ is dragged, the panel that needs no training is drawn before any training begins.
        handle = player.control("τ").locator(".noUi-handle").bounding_box()
        player.box.locator(".playground-one_flagged_image").evaluate(
            "image => new MutationObserver(() => said.push('drawn')).observe(image, {attributeFilter: ['src']})"
        )
        with player.until_ready():
            page.mouse.move(handle["x"] + 5, handle["y"] + 5)
            page.mouse.down()
            page.mouse.move(handle["x"] + 200, handle["y"] + 5)
        said = page.evaluate("said")
        assert said.index("drawn") < said.index("Training…")
        page.mouse.up()
        player.press("Reset")

        for button in ("Next wrong expert", "Next changed by τ"):
            player.set("test image", "1")
            player.press(button)
            assert player.box.locator(".playground-one_test_image").is_visible()
            assert player.control("test image").locator(".widget-readout").inner_text() != "1", button
