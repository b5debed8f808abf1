"""Writes page.png: the page with two short runs that have finished and one that is live. It needs Chromium.

python docs/page_screenshot.py corpus.jsonl
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import homespun

STEPS = 300
SETTINGS = {"model": "2m", "seq_len": 128, "batch_size": 8, "steps": STEPS, "eval_every": 50}
RUNS = {"adamw": {"optimizer": "adamw"}, "muon-low-lr": {"lr": 0.001}, "muon": {}}  # the last is the live one
# Chromium gets no network but loopback.
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def start_training(name, data):
    settings = SETTINGS | RUNS[name] | {"name": name, "data": data}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    return subprocess.Popen([sys.executable, "-m", "homespun", "train", *flags])


def screenshot(url, live, process):
    """Taken once the live run is three quarters done."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 1020}, device_scale_factor=1.5)
        while not any(run.name == live and run.step >= 0.75 * STEPS for run in homespun.list_runs().runs):
            if process.poll() is not None:
                sys.exit(f"{live} ended before the screenshot.")
            page.wait_for_timeout(500)
        page.goto(f"{url}/#smoothing=0.8&" + "&".join(f"run={name}" for name in reversed(RUNS)))
        page.wait_for_selector(".details .trace", state="attached")
        return page.screenshot()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="text to pretrain on")
    data = parser.parse_args().data.resolve()
    target = Path(__file__).resolve().with_name("page.png")
    *finished, live = RUNS
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home), homespun.serve(port=0) as server:
        for name in finished:
            if start_training(name, data).wait():
                sys.exit(f"{name} failed.")
        with start_training(live, data) as process:
            try:
                picture = screenshot(server.url, live, process)
            finally:
                process.terminate()
    # A palette makes the file small. The default method, median cut, would tint the greys.
    image = Image.open(io.BytesIO(picture)).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(target, optimize=True)


if __name__ == "__main__":
    main()
