"""Making reports and runs' folders, and reading the page as text or in a browser."""

import html
import io
import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from framework.cli import main


def report(*runs):
    assert main(["report", *runs, "--output", "report.html"]) == 0
    return Path("report.html").read_text(encoding="utf-8")


def section(page, name):
    """Its text, as one line."""
    (markup,) = re.findall(rf'<section id="{name}".*?</section>', page, re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub("<wbr>|</?bdi>", "", markup))).split())


def written(folder, scores=None, lines=(), config=None, is_finished=True):
    """A run's folder, made without a run."""
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if is_finished:
        Path(folder, "model_final.pth").touch()
    if scores is not None:
        Path(folder, "results.json").write_text(json.dumps(scores))
    if config is not None:
        Path(folder, "config.yaml").write_text(config)
    return folder


@contextmanager
def in_browser():
    """Opens report.html, and then checks that it asked for nothing else and raised no error."""
    from playwright.sync_api import sync_playwright

    url, requests, problems = Path("report.html").resolve().as_uri(), [], []
    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "args": ["--host-resolver-rules=MAP * ~NOTFOUND"]}
        # Without its own policy, which would stop a request or a script before this test could see it.
        tab = playwright.chromium.launch(**options).new_page(offline=True, bypass_csp=True)
        tab.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda problem: problems.append(problem))
        tab.goto(url)
        yield tab
    assert ([each for each in requests if not each.startswith("data:")], problems) == ([url], [])


def seen(locator):
    return np.array(Image.open(io.BytesIO(locator.screenshot())).convert("RGB")).astype(int)


def where(pixels, colour):
    return np.abs(pixels - ImageColor.getrgb(colour)).max(2) < 24
