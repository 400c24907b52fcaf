"""The report as a person sees it in Chromium."""

import shutil

import pytest

from pawl import pipelines
from pawl.components.records import EpisodeRecord, Grade
from pawl.components.storage.run_directory import RunDirectory
from tests.reported_runs import HOSTILE, HOSTILE_AS_SHOWN, MARKUP, group_of, write_collapsed_run, write_run
from tests.servers import sign_in
from tests.stored_runs import FORMAT_1

pytestmark = pytest.mark.browser


@pytest.fixture
def show(page, tmp_path):
    """`show(*runs)` opens their report. The test fails if the page logs an error or asks for anything."""
    problems = []
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_report(*runs, **options):
        page.goto(pipelines.report(*runs, output=tmp_path / "page.html", **options).as_uri())
        return problems

    yield open_report
    assert problems[:3] == []


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


def test_any_text_is_shown_as_text(page, show, expect, tmp_path):
    call = {"function": {"name": HOSTILE, "arguments": ""}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": HOSTILE}]
    groups = [
        group_of(0, Grade(0, {HOSTILE: 0}), Grade(error=HOSTILE), text=HOSTILE, completion=HOSTILE),
        group_of(1, 1, completion="W" * 1_000_000),
        group_of(2, 1, episode=EpisodeRecord(messages, turns=1)),
    ]
    run = write_run(tmp_path / "<img src=x>\u202e", [groups], metrics=lambda step: {f"train/rewards/{HOSTILE}": 1})
    RunDirectory(run).update_state(error=HOSTILE)
    page.set_viewport_size({"width": 380, "height": 800})
    problems = show(run)
    expect(page.locator("h1")).to_have_text("<img src=x>⟨U+202E⟩")
    expect(page.locator(".finding")).to_contain_text(HOSTILE_AS_SHOWN)
    expect(page.locator("#curves h3").last).to_have_text(f"Reward: {HOSTILE_AS_SHOWN}")
    expect(page.locator("#unsolved td .clamp")).to_have_text(HOSTILE_AS_SHOWN)
    search = page.get_by_label("Search prompts and completions")
    search.fill(MARKUP)
    expect(page.locator(".count")).to_contain_text("2 of 3 groups")
    expect(page.locator(".detail .text")).to_have_text([HOSTILE_AS_SHOWN] * 4)
    page.locator(".groups > button").nth(1).click()
    expect(page.locator(".turn .call mark")).to_have_text(f"{HOSTILE_AS_SHOWN}()")
    expect(page.locator(".turn .result")).to_have_text(HOSTILE_AS_SHOWN)
    expect(page.locator(".result mark")).to_have_count(0)
    search.fill("www")
    expect(page.locator(".omitted")).to_have_text("960,000 characters left out here")
    page.wait_for_selector("#lengths .chart svg")
    assert page.evaluate("[window.broken, document.images.length, document.documentElement.scrollWidth]") == [
        None,
        0,
        380,
    ]

    assert problems == []
    assert page.evaluate("fetch('data:,').then(() => 'fetched', () => 'refused')") == "refused"
    page.goto("about:blank")
    problems[:] = [problem for problem in problems if "Content Security Policy" not in problem]


def test_the_keyboard_reads_charts_and_browses_groups(page, show, expect, tmp_path):
    steps = [
        [group_of(row, row % 2 and step > 1, 0, completion=f"try {step}.") for row in range(60)] for step in (1, 2)
    ]
    run = write_run(tmp_path / "first", steps)
    other = write_run(tmp_path / "second", steps, "train.optimizer.lr=0.125")
    RunDirectory(other).rollouts_file(1).unlink()
    show(run, other)
    expect(page.get_by_label("Settings that differ")).to_contain_text("0.125")
    page.wait_for_selector("#curves .chart svg")
    page.locator("#curves .chart").first.press("End")
    expect(page.locator("#tooltip")).to_contain_text("first 0.25 at step 2second 0.25 at step 2")
    expect(page.locator("#unsolved")).to_contain_text("Prompts never solved30 of 60 prompts")

    page.keyboard.press("/")
    page.keyboard.type("TRY 2")
    expect(page.locator(".count")).to_contain_text("60 of 120 groups")
    expect(page.locator(".sample .heading strong")).to_have_text(["1", "+0.5", "0", "-0.5"])
    assert page.evaluate("CSS.highlights.get('match').size") == 2
    page.get_by_label("Search prompts and completions").fill("")
    page.locator(".groups > [aria-current=true]").press("End")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".groups > button:visible")).to_have_count(120)
    expect(page.locator(".groups > button").nth(100)).to_be_focused()

    page.get_by_label("Pass rate of each prompt").press("ArrowDown")
    expect(page.locator("#tooltip")).to_contain_text("train row 3, step 21 of 2 passed")
    page.keyboard.press("Enter")
    expect(page.locator(".count")).to_contain_text("2 of 120 groupsOnly train row 3")

    page.get_by_label("Run", exact=True).select_option("second")
    expect(page.locator("#gaps")).to_contain_text("step 1 are no longer stored")
    expect(page.locator("#unsolved h2")).to_have_text("Prompts not solved in the stored samples")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Dark").press("Enter")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_every_view_of_the_releases_runs(page, show, expect, tmp_path):
    runs = shutil.copytree(FORMAT_1, tmp_path / "runs")
    write_run(runs / "empty", [])
    write_collapsed_run(runs / "collapsed")
    show(runs)
    expect(page.locator(".finding", has_text="collapsed")).to_contain_text("Collapse. ")
    page.get_by_label("All metrics").check()
    page.get_by_label("Smoothing").fill("0.5")
    page.get_by_label("Against", exact=True).select_option("Time")
    expect(page.locator("#curves h3", has_text="train/critic/loss")).to_be_visible()
    page.get_by_label("Run", exact=True).select_option("episodes")
    page.get_by_label("Order").select_option("Oldest")
    page.get_by_label("Search prompts and completions").fill("bvd")
    sample = page.locator(".sample", has_text="sample 0-0")
    expect(sample.locator(".turn > .quiet")).to_have_text(["user", "assistant", "user", "assistant"])
    page.get_by_label("View").select_option("All tokens")
    assert sample.locator("mark > span").all_text_contents() == list("bvd\ntw")
    expect(sample.locator(".text")).to_contain_text("more")
    for name in ("grpo-killed", "fork"):
        page.get_by_label("Run", exact=True).select_option(name)
        for samples in ("Training", "Held out"):
            page.get_by_label("Samples", exact=True).select_option(samples)
            page.get_by_label("Period").select_option(index=2)
            for chart in page.locator("#samples .chart").all():
                chart.hover()
                expect(page.locator("#tooltip")).not_to_be_empty()
    expect(page.locator(".sample mark")).to_have_count(0)  # Held-out samples are not trained on.
    show(runs / "dpo-lora")
    expect(page.locator("#samples")).to_contain_text("Offline training")


def test_a_finished_runs_page_opens_from_prefect_and_from_mlflow(toy, page, expect, tmp_path, prefect_server, cluster):
    with pipelines.ui() as addresses:
        pipelines.train(toy, "train.steps=1", run_dir=tmp_path / "linked")
        flow_run = RunDirectory(tmp_path / "linked").read_state().flow_run
        sign_in(page, addresses.mlflow_link)
        sign_in(page, addresses.prefect_link)
        page.goto(f"{addresses.prefect}/runs/flow-run/{flow_run}")
        page.get_by_role("tablist").get_by_text("Artifacts").click()
        page.locator("a[href*='/artifacts/']", has_text="report").first.click()
        link = page.get_by_role("link", name="Open the report").first.get_attribute("href")
        page.goto(link)
        expect(page.frame_locator("iframe").locator("h1")).to_have_text("linked")
        expect(page.frame_locator("iframe").locator(".sample mark").first).to_be_visible()
        page.goto(link.removesuffix("/artifacts/report.html"))
        assert page.get_by_role("link", name="Open the report").evaluate("link => link.href") == link
