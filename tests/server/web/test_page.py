"""The status page in real Chromium."""

import io
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.server.web.browsing import ADMIN, TEAM
from tests.support.daemon import Daemon
from tests.support.scripted_ranks import ScriptedGroup

PATIENCE_MS = 60_000
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture
def page():
    """A browser for each test: Playwright keeps a loop running, which would break async tests meanwhile."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program, args=offline)
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.errors, page.requested = [], []
        page.on("pageerror", lambda error: page.errors.append(error.message))
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
        browser.close()


def address(daemon):
    return f"http://{daemon.host}:{daemon.port}/"


def cell(page, rank):
    return page.locator(f'.grid i[data-rank="{rank}"]')


def colour(element):
    with Image.open(io.BytesIO(element.screenshot())) as picture:
        return picture.convert("RGB").getpixel((picture.width // 2, picture.height // 2))


def test_it_follows_a_job_from_start_to_failure(page):
    with Daemon() as daemon:
        page.goto(address(daemon))
        expect(page.locator("#empty")).to_contain_text("No jobs")

        with ScriptedGroup(daemon, "train", 100) as ranks:
            ranks.hold_up([42])
            expect(page.locator(".verdict")).to_contain_text("rank 42 (node5, pid 1042) last finished")
            expect(page.locator('.grid i[data-state="waiting"]')).to_have_count(99)
            expect(page).to_have_title("(1) pgcomm")
            (red, _, blue), (others_red, _, others_blue) = colour(cell(page, 42)), colour(cell(page, 7))
            assert red > blue + 100 and others_red < others_blue

            cell(page, 42).click()
            expect(page.locator("#steps tr").last).to_contain_text("finished all_reduce #117")
            page.get_by_role("button", name="Python stacks").click()
            expect(page.locator("#stacks")).to_contain_text("in load_batch")
            page.keyboard.press("Escape")

            ranks.kill(42)
            expect(cell(page, 42)).to_have_attribute("data-state", "dead")
        expect(page.locator(".phase")).to_contain_text("ended")
        expect(page.locator(".verdict")).to_have_text("rank 42 (node5, pid 1042) died")
        expect(page.locator('.grid i[data-state="blamed"]')).to_have_attribute("data-rank", "42")

        page.get_by_label("Filter jobs").fill("other")
        expect(page.locator(".job")).to_have_count(0)
        assert page.errors == []
        assert all(each.startswith(address(daemon)) for each in page.requested)
    expect(page.locator("#pulse")).to_contain_text("the daemon does not answer; as of")


def test_it_asks_for_a_token_and_shows_foreign_text_as_text(page, locked):
    mine = ScriptedGroup(locked, f"team-{MARKUP}", 2, name=MARKUP, token=TEAM, host=lambda rank: MARKUP)
    with mine, ScriptedGroup(locked, "hidden", 1, token=ADMIN):
        mine.hold_up([1], site=MARKUP, label=MARKUP, shape=MARKUP)
        page.goto(address(locked))
        for token, refusal in (("wrong-token", ""), (TEAM, "The daemon does not know that token.")):
            expect(page.locator("#sign-in")).to_be_visible()
            expect(page.locator("#refusal")).to_have_text(refusal)
            page.get_by_label("asks for a token").fill(token)
            page.keyboard.press("Enter")

        job = page.locator(".job", has_text=f"team-{MARKUP}")
        expect(job.locator("h3")).to_have_text(MARKUP)
        expect(page.locator("#jobs")).not_to_contain_text("hidden")
        job.get_by_role("button", name="rank 1").click()
        expect(page.locator("#steps .arguments").first).to_contain_text(f"shape={MARKUP}")
        page.get_by_role("button", name="Close").click()
        mine.fail(1, f"raised {MARKUP}")
        expect(job.locator(".verdict")).to_contain_text(f"raised {MARKUP}")
        expect(page.locator("b, img[src=x]")).to_have_count(0)
        assert not any("wrong-token" in each for each in page.requested)

        # Even a mistake in the page's script could not turn text into markup.
        attempt = "() => { try { document.body.innerHTML = '<b></b>' } catch (error) { return error.name } }"
        assert page.evaluate(attempt) == "TypeError"

        page.get_by_role("button", name="Forget token").click()
        expect(page.locator("#sign-in")).to_be_visible()
        expect(page.locator(".job")).to_have_count(0)
