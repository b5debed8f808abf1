"""The page, in headless Chromium, against a real server. The tests share one tab, because plotly.js is slow to load."""

import base64
import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from chat_support import FACT, QUESTION, chat, teach, tune, write_chats
from page_support import CHROMIUM, Tab, chromium
from PIL import Image
from playwright.sync_api import expect
from preference_support import prefer
from serving_support import empty_home, pool_of, serving, tiny_home, wait_until
from support import QUICK, TINY, column, train, write_rows
from vision_support import write_vision_model

import homespun
from homespun.inference.scheduler import Scheduler

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# A folder's name cannot have a slash, nor on Windows a "<".
ODD_NAME = "it's #1 & 100%" if sys.platform == "win32" else "<img src=x onerror=alert(1)> it's #1 & 100%"
LONG_STEPS, SPIKE_STEP, SPIKE = 50_000, 31_234, 9.5
VIEWS = ["overview", "samples", "data", "chat", "compare", "settings"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        teach("taught", method="full")
        homespun.compare("taught", data=write_rows("asked.jsonl", [chat(QUESTION, FACT)]), max_tokens=20, device="cpu")
        prefer("pairs", steps=2)
        train("plain", sample_prompts=["The weaver"], eval_every=3)
        write_odd_run()
        write_long_run()
        shutil.copytree("runs/plain", "runs/broken")
        Path("runs/broken/run.json").write_text("{")
    return home


def write_odd_run():
    """Markup in its name, data, file name, samples, settings and comparison. Its 26th row has no answer."""
    rows = [chat(f"{n} {MARKUP}", f"{MARKUP} {n}") for n in range(25)] + [chat("Anyone there?")]
    data = write_rows("&lt;odd&gt;.jsonl", rows)
    settings = {"model": "base", "steps": 2, "batch_size": 2, "device": "cpu", "sample_prompts": [MARKUP]}
    homespun.train(name="odd", data=data, val_data=write_chats("few.jsonl", 2), **settings)
    homespun.compare("odd", data=data, max_rows=2, max_tokens=2, device="cpu")
    Path("runs/odd").rename(Path("runs", ODD_NAME))


def write_long_run():
    """Too many steps to send them all, with a spike at one of them."""
    shutil.copytree("runs/plain", "runs/long")
    step = {"lr": 0.001, "grad_norm": 1.0, "tokens": 128, "seconds": 0.5, "memory_bytes": 10**8}
    rows = ({"step": n, "loss": SPIKE if n == SPIKE_STEP else 2.0} | step for n in range(1, LONG_STEPS + 1))
    write_rows("runs/long/metrics.jsonl", rows)


@pytest.fixture(scope="module")
def server(home):
    with serving(home) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_tab(browser, server):
    return Tab(browser, server.url)


@pytest.fixture
def tab(shared_tab, home, monkeypatch):
    """Each test also shows that nothing went wrong in the page, and that no request left the server's origin."""
    monkeypatch.chdir(home)
    shared_tab.requests.clear()
    shared_tab.problems.clear()
    shared_tab.page.set_viewport_size({"width": 1280, "height": 800})
    shared_tab.page.emulate_media(color_scheme="light")
    yield shared_tab
    shared_tab.page.unroute_all()
    assert shared_tab.problems == []
    assert [request.url for request in shared_tab.requests if not request.url.startswith(shared_tab.url + "/")] == []


def figure(page, label):
    return page.locator(".figures > div", has=page.get_by_text(label, exact=True)).locator("dd").first


def ask(page, text):
    """Returns each model's answer."""
    turns = page.get_by_role("article").count()
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("article")).to_have_count(turns + 1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    answers = page.get_by_role("article").last.locator(".answer")
    return ["".join(answer.locator("> .prose").all_text_contents()) for answer in answers.all()]


def new_chat(tab, run, max_tokens=20):
    page = tab.open(run, view="chat")
    page.get_by_role("button", name="New chat").click()
    page.get_by_text("Options").click()
    page.get_by_label("Most tokens").fill(str(max_tokens))
    page.get_by_text("Options").click()
    return page


@pytest.fixture
def live_run(home):
    """In a process of its own, which rests after each step."""
    settings = TINY | {"name": "live", "steps": 100_000, "device": QUICK, "eval_every": 10}
    code = f"import homespun, time; homespun.train(**{settings!r}, on_record=lambda record: time.sleep(0.1))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=home, stderr=subprocess.DEVNULL) as process:
        yield process
        process.kill()


def test_a_live_run_is_followed_and_then_stopped_by_keyboard(tab, live_run):
    page = tab.open("plain")
    page.get_by_role("link", name=re.compile("^live running.*left")).click()
    expect(figure(page, "Time left")).to_have_text(re.compile(r"\d"))
    expect(page).to_have_title(re.compile(r"^\d+% · live"))

    # An update takes away neither the focus, nor what is being typed, nor the place on the page.
    points = len(tab.drawn()[0]["x"])
    step = figure(page, "Step").inner_text()
    field = page.get_by_label("Zoom to step")
    field.press_sequentially("123")
    page.evaluate("scrollTo(0, 100)")
    tab.until(lambda: figure(page, "Step").inner_text() != step)
    tab.until(lambda: page.locator(".plot").first.evaluate("plot => plot.data[0].x.length") > points)
    expect(field).to_be_focused()
    expect(field).to_have_value("123")
    assert page.evaluate("scrollY") == 100

    # Nor the zoom, nor a selection.
    page.keyboard.press("Enter")
    page.get_by_role("heading", level=1).select_text()
    step = figure(page, "Step").inner_text()
    tab.until(lambda: figure(page, "Step").inner_text() != step)
    assert page.locator(".plot").first.evaluate("plot => plot.layout.xaxis.range") == [0, 123]
    assert page.evaluate("getSelection().toString()").strip() == "live"

    # The dialog opens on the harmless choice.
    tab.tab_to(page.get_by_role("button", name="Stop and save live"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog", name="Stop live?")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert not tab.sent_to("/api/stop")

    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".heading .badge")).to_have_text("stopped")
    live_run.wait(timeout=60)
    last_step = column("live", "step")[-1]
    assert Path(f"runs/live/checkpoints/step-{last_step:07}").exists()
    expect(page.locator(".figures")).to_contain_text(f"saved at {last_step:,}")
    expect(page.get_by_role("status")).to_have_text("live: stopped")


def test_the_charts_and_figures_are_the_runs_own_numbers(tab):
    page = tab.open("plain", smoothing=0)
    losses, val_losses = column("plain", "loss"), column("plain", "val_loss")
    training, validation = tab.drawn()
    assert training["y"] == pytest.approx(losses, rel=1e-5)
    assert (validation["x"], validation["y"]) == ([3, 6], pytest.approx(val_losses, rel=1e-5))
    expect(figure(page, "Validation loss")).to_have_text(f"{val_losses[-1]:.3f}")
    assert tab.drawn("Learning rate")[0]["y"] == pytest.approx(column("plain", "lr"), rel=1e-5)
    used, planned = tab.drawn("Memory")
    assert used["y"] == pytest.approx(column("plain", "memory_bytes"), rel=1e-5)
    assert planned["y"][0] == page.request.get(f"{tab.url}/api/run?run=plain").json()["planned_bytes"]
    expect(page.get_by_role("region", name="Devices")).to_contain_text("100%")

    page.get_by_label("Smoothing").fill("0.5")
    page.get_by_role("link", name="Tokens").click()
    page.get_by_role("link", name="Log", exact=True).click()
    tab.until(lambda: page.locator(".plot").first.evaluate("plot => plot.layout.yaxis.type") == "log")
    raw, smooth, _ = tab.drawn()
    assert raw["x"][0] == column("plain", "tokens")[0]
    assert smooth["y"][:2] == pytest.approx([losses[0], (0.5 * losses[0] + losses[1]) / 1.5], rel=1e-5)

    # The last validation ends after the last step, and must still be on the chart.
    page.get_by_role("link", name="Time").click()
    tab.until(lambda: tab.drawn()[0]["x"] != raw["x"])
    axis_end = page.locator(".plot").first.evaluate("plot => plot.layout.xaxis.range[1]")
    assert axis_end == tab.drawn()[-1]["x"][-1] > tab.drawn()[0]["x"][-1]


def test_zooming_into_a_long_run_finds_the_step_of_a_spike(tab):
    page = tab.open("long", smoothing=0)
    _, high, mean = tab.drawn()
    assert len(mean["x"]) < 2000
    assert max(mean["y"]) < 3 < max(high["y"]) == SPIKE

    box = page.locator(".nsewdrag").first.bounding_box()
    spike = box["x"] + box["width"] * SPIKE_STEP / LONG_STEPS
    page.mouse.move(spike, box["y"] + 50)
    expect(page.locator("line-chart header").first).to_contain_text("step 31,")
    page.mouse.move(spike - 60, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(spike + 60, box["y"] + 50, steps=3)
    page.mouse.up()
    tab.until(lambda: "from" in tab.parameters())
    assert int(tab.parameters()["from"][0]) < SPIKE_STEP < int(tab.parameters()["to"][0])

    page.mouse.dblclick(spike, box["y"] + 50)
    tab.until(lambda: "from" not in tab.parameters())

    # Steps take half a second each.
    tab.open("long", smoothing=0, x="seconds", **{"from": SPIKE_STEP / 2 - 50, "to": SPIKE_STEP / 2 + 50})
    tab.until(lambda: len(tab.drawn()) == 1)
    [line] = tab.drawn()
    assert line["x"][line["y"].index(SPIKE)] == pytest.approx(SPIKE_STEP / 2 / 3600)
    page.get_by_role("link", name="Reset").click()
    tab.until(lambda: len(tab.drawn()) == 3)


def test_several_runs_by_keyboard(tab):
    page = tab.open("tuned")
    page.locator("#skip").focus()
    tab.tab_to(page.get_by_label("Show taught"))
    page.keyboard.press("Space")
    expect(page.get_by_role("heading", level=1)).to_have_text("2 runs")
    expect(page.get_by_label("Show taught")).to_be_focused()
    chart = page.locator("line-chart").first
    expect(chart.locator(".run-name")).to_have_text(["tuned", "taught"])

    tab.tab_to(chart.locator(".plot"))
    for key in ("Home", "ArrowRight", "ArrowRight"):  # a fine-tune is validated at step 0
        page.keyboard.press(key)
    expect(chart.locator("header")).to_contain_text("step 2")
    expect(chart.locator(".legend li").last).to_contain_text(f"loss {column('taught', 'loss')[1]:.3f}")

    tab.tab_to(page.get_by_role("link", name="Settings"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name=re.compile("^steps")).get_by_role("cell")).to_have_text(["4", "40"])
    expect(page.get_by_role("row", name=re.compile("^batch_ ?size"))).to_have_count(0)
    tab.tab_to(page.get_by_role("link", name=re.compile("^All")))
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name=re.compile("^batch_ ?size")).get_by_role("cell")).to_have_text(["4", "4"])

    page.go_back()
    page.go_back()
    expect(page.get_by_role("link", name="Overview")).to_have_attribute("aria-current", "page")


def test_unlike_objectives_do_not_share_a_loss_chart_and_a_damaged_run_hides_no_other(tab):
    page = tab.open("tuned", "pairs", "broken", "gone")
    chart = page.locator("line-chart", has=page.get_by_role("heading", name="Margin"))
    expect(chart.locator(".run-name")).to_have_text(["pairs"])
    expect(page.locator("line-chart", has_text="Training loss").locator(".run-name")).to_have_text(["tuned"])
    expect(page.locator("line-chart", has_text="Learning rate").locator(".run-name")).to_have_text(["tuned", "pairs"])
    expect(page.locator(".notice")).to_have_text([re.compile("no run called gone"), re.compile("^broken .*run.json")])
    tab.open("tuned", view="settings")
    assert all("409" in problem for problem in tab.problems)  # Chromium logs each refusal
    tab.problems.clear()


def test_findings_and_a_clusters_shares(tab):
    """A tiny run has neither, so they are added to the server's answers."""
    finding = {"cause": "data-starved", "evidence": MARKUP, "fix": "Run `ls`.", "basis": "measured", "step": 3}
    findings = {"findings": [finding | {"seconds_lost": 75}], "seconds": {"data": 3, "passes": 1}, "first_step": 2}
    devices = [
        {"name": name, "share": share, "tokens_per_second": 9, "busy": 1}
        for name, share in ((MARKUP, 0.75), ("cpu", 0.25))
    ]
    stretches = [
        {"first_step": 1, "last_step": 2, "devices": devices[1:]},
        {"first_step": 3, "last_step": 4, "devices": devices},
    ]
    detail = tab.page.request.get(f"{tab.url}/api/run?run=taught").json() | {"stretches": stretches}
    tab.page.route("**/api/findings?*", lambda route: route.fulfill(json=findings))
    tab.page.route("**/api/run?*", lambda route: route.fulfill(json=detail))

    page = tab.open("taught")
    page.get_by_role("button", name="1 finding").click()
    expect(page.locator(".finding")).to_be_in_viewport()
    expect(page.locator(".finding p")).to_have_text(
        [re.compile("^Data starved.*1 min 15 s lost"), MARKUP, "Fix: Run ls."]
    )
    expect(page.get_by_text("data 75%, passes 25%")).to_be_visible()
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("75%")
    page.get_by_text("Earlier devices").click()
    expect(page.get_by_text("Steps 1 to 2")).to_be_visible()


def test_samples_of_the_latest_validation_or_an_earlier_one(tab):
    first, latest = (samples["The weaver"] for samples in column("plain", "samples"))
    page = tab.open("plain", view="samples")
    assert page.locator(".answer .prose").text_content() == latest
    page.get_by_label("Validation").select_option("3")
    expect(page.locator(".answer h3")).to_contain_text("step 3")
    assert page.locator(".answer .prose").text_content() == first

    tab.open("tuned", view="samples")
    expect(page.locator(".empty")).to_contain_text("--sample-prompts")


def test_the_data_has_its_trained_tokens_marked_and_its_dropped_rows(tab):
    page = tab.open(ODD_NAME, view="data")
    rows = page.get_by_role("article")
    expect(rows).to_have_count(20)
    expect(rows.first.locator(".tokens")).to_contain_text(f"0 {MARKUP}")
    assert rows.first.locator("mark").all_text_contents() == [f"{MARKUP} 0<|im_end|>"]
    expect(rows.first.locator("mark")).to_have_css("text-decoration-line", "underline")
    expect(figure(page, "Dropped")).to_have_text("1")
    page.get_by_text("1 row", exact=True).click()
    expect(page.get_by_role("row", name="&lt;odd&gt;.jsonl").get_by_role("cell")).to_have_text("26")

    page.get_by_role("link", name="Next").last.click()
    expect(rows).to_have_count(5)
    expect(rows.first).to_contain_text("Row 21")
    page.get_by_role("link", name="Validation").click()
    expect(rows).to_have_count(2)

    tab.open("pairs", view="data")
    expect(rows.first.get_by_role("heading")).to_have_text([re.compile("Chosen"), re.compile("Rejected")])


def test_the_rows_of_compare(tab):
    page = tab.open("taught", view="compare")
    expect(page.get_by_role("article")).to_contain_text(QUESTION)
    base, run = page.locator(".answer").all()
    expect(run.locator(".prose")).to_have_text(FACT)
    expect(run.locator(".badge")).to_have_text("score 1")
    expect(base.locator(".badge")).to_have_text("score 0")
    page.get_by_role("link", name="Worse (0)").click()
    expect(page.get_by_role("article")).to_have_count(0)

    tab.open("tuned", view="compare")
    expect(page.locator(".empty pre")).to_have_text("homespun compare tuned")


def test_the_base_and_the_run_answer_side_by_side_each_with_its_own_history(tab):
    page = new_chat(tab, "taught")
    base, taught = ask(page, QUESTION)
    expect(page.locator(".answer bdi")).to_have_text(["base", "taught"])
    assert taught == FACT
    assert base not in ("", FACT)

    page.get_by_role("link", name="Settings").click()
    page.get_by_role("link", name="Chat").click()
    tab.settle()
    ask(page, "And then?")
    sent = {body["model"]: body["messages"] for body in (r.post_data_json for r in tab.sent_to("/v1/chat/completions"))}
    assert sent == {
        "base": chat(QUESTION, base, "And then?")["messages"],
        "taught": chat(QUESTION, FACT, "And then?")["messages"],
    }


def test_a_pretrained_model_continues_the_text(tab):
    page = new_chat(tab, "plain", max_tokens=8)
    expected = homespun.load("plain", device="cpu").generate("The", max_tokens=8, temperature=0)
    assert ask(page, "The") == ["The" + expected]


def test_stopping_an_answer_frees_the_servers_slots(tab, server, monkeypatch):
    step = Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda scheduler: (time.sleep(0.1), step(scheduler))[1])
    page = new_chat(tab, "tuned", max_tokens=400)
    page.locator("#message").fill(QUESTION)
    page.keyboard.press("Enter")
    expect(page.locator(".answer h3").first).to_contain_text("writing")
    page.keyboard.press("Escape")
    expect(page.locator(".answer h3").first).to_contain_text("stopped")
    wait_until(lambda: pool_of(server).requests == 0, seconds=20)


def test_reasoning_is_folded_and_an_error_in_mid_answer_is_shown(tab):
    chunks = [{"choices": [{"delta": delta}]} for delta in ({"reasoning_content": "Hm."}, {"content": MARKUP})]
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in [*chunks, {"error": {"message": "No memory."}}])
    tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream, content_type="text/event-stream"))
    page = new_chat(tab, "tuned")
    assert ask(page, MARKUP) == [MARKUP, MARKUP]
    expect(page.locator(".answer .problem")).to_have_text(["No memory.", "No memory."])
    expect(page.get_by_text("Hm.").first).to_be_hidden()
    page.locator(".reasoning summary").first.click()
    expect(page.get_by_text("Hm.").first).to_be_visible()


def test_a_vision_run_has_its_images_folded_and_answers_about_one(tab, tmp_path):
    with contextlib.chdir(tmp_path):
        write_vision_model()
        tune("seeing", data="data/chats.jsonl", steps=1, eval_every=0)
    shutil.move(tmp_path / "runs/seeing", "runs")
    page = tab.open("seeing", view="data")
    expect(page.locator(".tokens").last).to_contain_text("<|vision_start|><|image_pad|>\u00d76<|vision_end|>")

    Image.new("RGB", (4, 4), "red").save("red.png")
    page = new_chat(tab, "seeing", max_tokens=4)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach images").click()
    chooser.value.set_files("red.png")
    expect(page.locator(".composer img")).to_have_js_property("naturalWidth", 4)
    expected = homespun.generate("seeing", "What is it?", image="red.png", temperature=0, max_tokens=4, device="cpu")
    assert ask(page, "What is it?")[1] == expected
    [message] = tab.sent_to("/v1/chat/completions")[0].post_data_json["messages"]
    url = "data:image/png;base64," + base64.b64encode(Path("red.png").read_bytes()).decode()
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is it?"},
    ]
    expect(page.locator(".composer img")).to_have_count(0)


@pytest.mark.parametrize("view", VIEWS)
def test_markup_stays_text_and_fits_a_phone(tab, view):
    tab.page.set_viewport_size({"width": 375, "height": 700})
    page = tab.open(ODD_NAME, "tuned", view=view)
    if view == "overview":
        assert ODD_NAME not in json.dumps(tab.drawn())  # plotly would read its tags
    if view in ("samples", "data", "compare", "settings"):
        expect(page.locator("#view")).to_contain_text(MARKUP)
    expect(page.locator("#header")).to_contain_text(ODD_NAME)
    expect(page.locator("img:not(.brand img), b:text-is('bold')")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    expect(page.get_by_role("link", name="Settings")).to_be_attached()
    expect(page.get_by_role("list", name="Runs")).to_be_hidden()


def test_a_tap_reads_a_chart_and_a_swipe_scrolls_past_it(browser, server):
    phone = Tab(browser, server.url, viewport={"width": 375, "height": 700}, is_mobile=True, has_touch=True)
    page = phone.open("plain")
    phone.drawn()
    box = page.locator(".nsewdrag").first.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + 20
    page.touchscreen.tap(x, y)
    expect(page.locator("line-chart header").first).to_contain_text("step 3")

    before = page.evaluate("scrollY")
    devtools = page.context.new_cdp_session(page)
    for kind, points in (("Start", [y]), ("Move", [y - 50]), ("Move", [y - 150]), ("End", [])):
        touches = [{"x": x, "y": height} for height in points]
        devtools.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": touches})
    phone.until(lambda: page.evaluate("scrollY") > before + 50)
    page.close()
    assert phone.problems == []


def contrast(*colors):
    """The ratio that WCAG defines, for two colors written as #rrggbb."""

    def luminance(color):
        channels = [byte / 255 for byte in bytes.fromhex(color[1:])]
        red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    dark, light = sorted(map(luminance, colors))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_color_schemes_have_contrast_and_the_charts_follow(tab, scheme):
    page = tab.open("plain")
    tab.drawn()
    page.emulate_media(color_scheme=scheme)

    def color(name):
        return page.evaluate("name => getComputedStyle(document.body).getPropertyValue(name)", f"--{name}")

    assert (contrast(color("page"), "#ffffff") > 10) == (scheme == "dark")
    tab.until(lambda: page.locator(".plot").first.evaluate("plot => plot.layout.plot_bgcolor") == color("card"))
    backgrounds = [color(name) for name in ("page", "sidebar", "card", "sunken")]
    for text in map(color, ("text", "muted", "good", "warning", "bad")):
        assert all(contrast(text, background) >= 4.5 for background in backgrounds), text
    assert all(contrast(color(f"color-{number}"), color("card")) >= 3 for number in range(8))


def test_a_hidden_tab_asks_for_nothing(tab):
    page = tab.open("plain", view="settings")
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    page.wait_for_timeout(200)
    tab.requests.clear()
    page.wait_for_timeout(3000)
    requests_while_hidden = list(tab.requests)
    page.evaluate(set_hidden, False)
    assert requests_while_hidden == []
    tab.until(lambda: tab.sent_to("/api/runs"))


def test_the_key_is_asked_for_and_the_page_outlasts_its_server(browser, home, tmp_path_factory):
    with empty_home(tmp_path_factory) as empty, serving(empty, api_key="sesame") as server:
        tab = Tab(browser, server.url)
        page = tab.page
        page.goto(f"{server.url}/#view=settings")
        key = page.get_by_label("Key", exact=True)
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_text("did not accept that key")).to_be_visible()
        key.fill("sesame")
        key.press("Enter")
        expect(page.locator(".empty pre")).to_have_text("homespun train")

    expect(page.locator("#connection")).to_contain_text("not answering")
    with serving(home, api_key="sesame", port=urlsplit(server.url).port):
        expect(page.get_by_label("Show tuned")).to_be_visible()
        expect(page.locator("#connection")).to_be_empty()
        page.close()
    assert not any("sesame" in request.url for request in tab.requests)
    assert all("Failed to load resource" in problem for problem in tab.problems)
