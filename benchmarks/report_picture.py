"""Takes the manual's picture of the report in Chromium: `python -m benchmarks.report_picture RUN...`."""

import argparse
import io
import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from pawl.pipelines import report

_WIDTH, _HEIGHT = 1280, 1330
# The picture has room for a row of curves, the pass rates and the top of the browser.
_LEFT_OUT = (
    "#runs, #stages, #chooser, #unsolved, #lengths, #curves :is(.scope, .card:nth-child(n+5)), .controls:has(select)"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--samples", choices=("Training", "Held out"), default="Training")
    parser.add_argument("--output", type=Path, default=Path("docs/report.png"))
    arguments = parser.parse_args()
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page(viewport={"width": _WIDTH, "height": _HEIGHT})
        page.goto(report(*arguments.runs, output=Path(folder, "report.html")).as_uri())
        page.get_by_label("Samples", exact=True).select_option(arguments.samples)
        page.locator(_LEFT_OUT).evaluate_all("parts => parts.forEach((part) => { part.hidden = true; })")
        page.evaluate("scrollTo(0, 0)")
        page.wait_for_selector("#prompts .chart svg")
        picture = Image.open(io.BytesIO(page.screenshot()))
    picture.save(arguments.output, optimize=True)


if __name__ == "__main__":
    main()
