"""The playground page, in a browser."""

from playwright.sync_api import expect

from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server

HTML_PAYLOAD = '<script>document.title = "x"</script><img src=x onerror="document.title = 1">'


def test_playground_compares_two_policies_and_escapes_model_output(checkpoint, page):
    script = Script(
        think=build_reasoning("maybe <b>7</b>", *["surely 42"] * 5) + HTML_PAYLOAD,
        answer=HTML_PAYLOAD,
    )
    errors = []
    page.on("pageerror", errors.append)
    with run_fake_server(checkpoint(), ["--api-key", "secret"]) as server:
        page.goto(f"{server.url}/playground")
        expect(page.locator("#status")).to_have_text("Enter this server's API key.")
        page.fill("#key", "secret")
        page.fill("#question", str(script))
        baseline_panel, policy_panel = (
            page.locator("section").nth(0),
            page.locator("section").nth(1),
        )
        policy_panel.locator(".policy select").select_option("confidence")
        policy_panel.get_by_label("repeats").fill("2")
        page.click("#go")
        expect(page.locator("#status")).to_contain_text("confidence took")

        assert policy_panel.locator("mark").all_inner_texts() == [
            "probe: <b>7</b>, confidence 0.500",
            *["probe: 42, confidence 0.999"] * 2,
        ]
        assert "</b> then.\n\nprobe: <b>7" in policy_panel.locator(".reasoning").text_content()
        assert policy_panel.locator("circle").count() == 3
        assert (
            baseline_panel.locator(".answer").inner_text()
            == policy_panel.locator(".answer").inner_text()
            == HTML_PAYLOAD
        )
        assert page.locator("main img, main script, main b").count() == 0

        page.fill("#system-prompt", "Be brief.")
        page.fill("#max-tokens", "2000")
        page.fill("#schema", "{")
        page.click("#go")
        expect(page.locator("#status")).to_contain_text("The JSON schema is not valid JSON")
        page.fill("#schema", '{"type": "object"}')
        with page.expect_request("**/chat/completions") as request_info:
            page.click("#go")
        expect(page.locator("#status")).to_contain_text("confidence took")
        request = request_info.value.post_data_json
        assert request["messages"][0] == {"role": "system", "content": "Be brief."}
        assert request["max_tokens"] == 2000
        assert baseline_panel.locator(".answer").inner_text() == script.constrained

        draft_script = Script(
            think=build_reasoning("maybe 7", *["surely 42"] * 20),
            constrained='{"answer": "<b>{claim}</b>"}',
        )
        page.fill("#question", str(draft_script))
        baseline_panel.locator(".policy select").select_option("draft")
        baseline_panel.get_by_label("gap").fill("200")
        page.click("#go")
        expect(page.locator("#status")).to_contain_text("of the time of draft")
        drafts = baseline_panel.locator(".draft")
        assert drafts.first.text_content().startswith("draft rejected (low_confidence): json")
        assert drafts.nth(1).text_content().startswith("draft rejected (unconfirmed)")
        assert drafts.last.text_content().startswith("draft accepted: json")
        assert drafts.last.text_content().endswith('{"answer": "<b>42</b>"}')
        assert f"{drafts.count()} drafts" in baseline_panel.locator(".figures").inner_text()
        assert baseline_panel.locator(".reasoning").text_content().split()[0] == "draft"
        assert page.locator("main b").count() == 0

        policy_panel.get_by_label("cue").fill("no box")
        page.click("#go")
        expect(policy_panel.locator(".error")).to_contain_text("must end in")
        page.close()
    assert not errors
