"""The status page in real Chromium."""

import contextlib
import io
from types import SimpleNamespace

from PIL import Image
from playwright.sync_api import expect

from pgproto import messages as m
from tests.client.cli.commands import wait_until
from tests.server.web.browsing import ADMIN, TEAM, status
from tests.support.daemon import Daemon, Restartable
from tests.support.scripted_ranks import ScriptedGroup
from tests.support.steps import Simulation, late

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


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

            def stands_out():
                """On a busy machine, any one status may find these ranks silent."""
                (red, _, blue), (others_red, _, others_blue) = colour(cell(page, 42)), colour(cell(page, 7))
                return red > blue + 100 and others_red < others_blue

            wait_until(stands_out, "the late rank has a colour of its own")

            cell(page, 42).click()
            expect(page.locator("#steps tr").last).to_contain_text("finished all_reduce #117")
            page.get_by_role("button", name="Python stacks").click()
            expect(page.locator("#stacks")).to_contain_text("in load_batch")

            ranks.kill(42)
            expect(page.locator("#rank-facts")).to_contain_text("dead: died")
            page.keyboard.press("Escape")
            expect(cell(page, 42)).to_have_attribute("data-state", "dead")
        expect(page.locator(".phase")).to_contain_text("ended")
        expect(page.locator(".verdict")).to_have_text("rank 42 (node5, pid 1042) died")
        expect(page.locator('.grid i[data-state="dead"]')).to_have_attribute("data-rank", "42")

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
        job.locator(".ranks", has_text="rank 1").click()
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


def test_a_link_opens_a_job_with_its_timeline_or_a_rank_and_it_all_fits_a_phone(page):
    job = Simulation(4).steps(120, late({2: 0.005}))
    with (
        Daemon() as daemon,
        ScriptedGroup(daemon, "résumé & co", 40) as ranks,
        ScriptedGroup(daemon, "other", 1),
    ):
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(address(daemon))
        page.get_by_label("Filter jobs").fill("RESUME")
        expect(page.locator(".job h2")).to_have_text(["résumé & co"])
        page.get_by_role("link", name="timeline").click()

        def straggles():
            ranks.follow(job, role=lambda rank: 2 if rank == 33 else 0)
            return page.locator(".grid .straggler").count()

        wait_until(straggles, "there is a verdict")
        page.reload()
        expect(page.locator(".job")).to_have_count(1)
        expect(page.locator(".verdict")).to_contain_text("rank 33 (node4, pid 1033) was last in 100 of")
        expect(page.locator(".who")).to_have_text([f"rank {rank}" for rank in (*range(15), 33)])
        expect(page.locator(".share")).to_have_text(["20%"] * 15 + ["0%"])
        widths = [row.locator("i").last.bounding_box()["width"] for row in page.locator(".track").all()[-2:]]
        assert widths[0] > 4 * widths[1]
        page.get_by_label("Next ranks").click()
        expect(page.locator(".who").first).to_have_text("rank 15")

        ranks.hold_up(range(0, 40, 2), site="/a/long/path" * 8 + ".py:31")
        expect(page.locator(".cohorts")).to_contain_text("late")
        overflowing = "all => all.filter(each => each.getBoundingClientRect().right > 390).length"
        assert page.locator("body *:not(.track *)").evaluate_all(overflowing) == 0

        cell(page, 0).focus()
        for key in ("End", "ArrowUp", "ArrowDown", "ArrowLeft", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#rank-name")).to_contain_text("Rank 38 ")
        link = page.url
        page.keyboard.press("Escape")
        expect(cell(page, 38)).to_be_focused()
        page.goto("about:blank")
        page.goto(link)
        expect(page.locator("#rank-facts")).to_contain_text("pid 1038")
        assert page.locator("dialog *").evaluate_all(overflowing) == 0
    assert [each for each in page.errors if "Failed to load" not in each] == []


def test_failures_come_first_with_all_their_causes_and_the_list_keeps_still(page):
    with Daemon() as daemon, contextlib.ExitStack() as stack:
        for attempt in range(5):
            with ScriptedGroup(daemon, "z-crashed", 2) as ranks:
                ranks.fail(1, f"raised Error{attempt}")
        *_, stepping = [stack.enter_context(ScriptedGroup(daemon, f"job-{at:02}", 2)) for at in range(30)]
        answer = {}

        def freeze_answer():
            """A busy machine could make any of these ranks look silent."""

            def all_answered():
                answer["next"] = status(daemon)
                return "silent" not in str(answer["next"])

            wait_until(all_answered, "all ranks answer")
            answer["now"] = answer["next"]

        freeze_answer()
        page.route(lambda url: url.endswith("/status?"), lambda route: route.fulfill(json=answer["now"]))
        page.goto(address(daemon))
        names, card = page.locator(".job h2"), page.locator(".job", has_text="job-29")
        expect(names.first).to_have_text("z-crashed")
        expect(page).to_have_title("(1) pgcomm")

        stepping.hold_up([1], age=6)
        freeze_answer()
        expect(card.locator(".phase")).to_have_text("held up")
        before = names.all_text_contents(), card.bounding_box(), page.title()
        stepping.do([0, 1])
        wait_until(lambda: freeze_answer() or "has waited" not in str(answer["now"]), "the wait is over")
        expect(card.locator(".phase")).to_have_text("live")
        assert (names.all_text_contents(), card.bounding_box(), page.title()) == before
        assert (before[0][1], before[2]) == ("job-29", "(2) pgcomm")

        page.get_by_role("link", name="2 earlier endings").click()
        expect(page.locator(".endings li").last).to_contain_text("raised Error0")
        page.go_back()
        expect(names).to_have_count(31)


def test_it_says_when_nothing_happens_and_when_the_daemon_has_lost_its_state(page):
    with Restartable() as daemon, ScriptedGroup(daemon, "train", 2) as ranks:
        ranks.follow(SimpleNamespace(pace=lambda *_: m.Pace(0, 0.0, 0.0, 600.0), timeline=lambda *_: None))
        page.goto(address(daemon))
        expect(page.locator(".phase")).to_contain_text("idle for 1")
        expect(page.locator(".verdict")).to_contain_text("nothing has happened for 6")
        daemon.restart()
        expect(page.locator("#restart")).to_contain_text("without its state. It had 1 job.")
        expect(page.locator("#empty")).to_contain_text("The daemon started")
