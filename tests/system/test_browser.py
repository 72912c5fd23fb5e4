"""The live page and the report, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.daemon import live_page
from tunerd_proto.v1 import RUN_STATE_PAUSED

pytestmark = pytest.mark.system

HOSTILE = '"><script>document.title = "broken into"</script><img src=x onerror="document.title = 1">'


@pytest.fixture
def page():
    """At a phone's width. The pages' policy is off, since it would stop a script too, and hide a fault in escaping."""
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 380, "height": 800}, bypass_csp=True)


def fits_and_has_its_images(page):
    page.evaluate("for (const image of document.images) image.loading = 'eager'")
    page.wait_for_function("[...document.images].every(image => image.complete)")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    return min(widths) > 0 and page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_live_page_follows_steers_and_compares_runs(page, daemon, make_spec, scorer, tmp_path):
    spec = make_spec(
        "steps=100000", "validation.every=5", f"validation.scorer={scorer}", "validation.drift_prompts=a fox"
    )
    spec.validation.prompts.append(HOSTILE)
    first = daemon.client.start(spec, id="first", labels={"note": HOSTILE}, paused=True)
    first.update({"validation.every": 0}, at_step=10).wait(applied=False)
    first.resume()
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    with live_page(daemon) as url:
        page.goto(url)
        page.get_by_label("first").check()
        second = daemon.client.start(make_spec("validation.split=2"), id="second")
        expect(page.locator("#queue tr td:first-child")).to_have_text(["first", "second"])
        expect(page.locator("#runs")).to_contain_text(f"note={HOSTILE}")
        assert [page.get_by_label(name).is_checked() for name in ("first", "second")] == [True, False]

        page.locator("#runs").get_by_role("link", name="first").click()
        expect(page.locator("#shown b")).to_contain_text("step 10")
        page.get_by_label("Step").press("ArrowLeft")
        expect(page.locator("#shown b")).to_contain_text("step 5")
        expect(page.locator(".cards figcaption").first).to_contain_text(HOSTILE)
        assert fits_and_has_its_images(page)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download this step").click()
        assert download.value.suggested_filename == "first-step-5.safetensors"
        assert download.value.path().read_bytes() == first.download(tmp_path, step=5)[0].read_bytes()

        page.get_by_label("Prompt").fill("an owl & a #fox")
        page.get_by_role("button", name="Try on step 5").click()
        expect(page.locator("#answer")).to_contain_text("Validated step 5:")
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("h1")).to_have_text("first paused")
        paused = first.status()
        page.get_by_role("button", name="Validate").click()
        expect(page.locator("#answer")).to_contain_text(f"Validated step {paused.step:,}:")
        expect(page.locator(".cards figcaption")).to_contain_text(["an owl & a #fox"])
        assert (paused.state, second.wait().step, page.title()) == (RUN_STATE_PAUSED, 4, "first")
        page.get_by_role("button", name="Resume").click()
        first.wait(step=paused.step + 1)

        page.get_by_role("link", name="All runs").click()
        for name in ("first", "second"):
            page.get_by_label(name).check()
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("figure", has_text="Training loss").locator("polyline")).to_have_count(2)
        assert (fits_and_has_its_images(page), page.title()) == (True, "Comparison")

    expect(page.locator("#trouble")).to_contain_text("out of date")
    assert all(each.startswith(url) for each in requests)


def test_the_report_shows_its_text_as_text(page, daemon, make_spec, tmp_path):
    spec = make_spec()
    spec.validation.prompts.append(HOSTILE)
    run_id = daemon.client.start(spec).wait().id
    daemon.cli("report", run_id, "--output", tmp_path)

    page.goto((tmp_path / "report.html").as_uri())

    assert (page.title(), page.locator("img").count()) == (f"{run_id}: succeeded", 2)
    assert fits_and_has_its_images(page)


def test_clips_play_in_the_report_and_the_live_page_under_their_policies(page, daemon, make_spec, tmp_path):
    spec = make_spec("steps=2", "validation.frames=9", family="wan")
    spec.validation.prompts.append(HOSTILE)
    run = daemon.client.start(spec, paused=True)
    page = page.context.browser.new_page(viewport={"width": 1000, "height": 3000})

    def plays():
        expect(page.locator("video").last).to_have_js_property("videoWidth", 32)
        expect(page.locator("video").last).to_have_attribute("aria-label", HOSTILE)
        for clip in page.locator("video").all():
            expect(clip).not_to_have_js_property("currentTime", 0)
        return page.locator("video").count()

    with live_page(daemon) as url:
        page.goto(f"{url}run?run={run.id}")  # The script inserts the clips as they arrive.
        run.resume()
        expect(page.locator("#shown b")).to_contain_text("step 2")
        assert plays()
    daemon.cli("report", run.wait().id, "--output", tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    assert plays() == 2


def test_the_live_page_says_when_the_daemon_is_away_and_recovers(page, own_daemon):
    with live_page(own_daemon) as url:
        page.goto(url)

        own_daemon.stop()
        expect(page.locator("#trouble")).to_contain_text("Fix:", timeout=30_000)  # A client would retry for 60 s.
        own_daemon.start()

        expect(page.locator("#trouble")).to_be_hidden()
