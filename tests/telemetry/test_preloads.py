from warmloop import Profile
from warmloop.cli import main
from warmloop.telemetry.report.ledger import read_ledger
from warmloop.testing import Call, Say, Use


async def test_traces_and_reports_say_which_preloads_were_used(api, shop, otel, tmp_path, capsys):
    api.script = [Use("refund_order"), Use("refund_shipping"), Say("Done")]
    profile = Profile.learn([(await shop(delivery="reference").run("Money back")).conversation for _ in range(2)])
    otel.clear()
    api.script = [Call("refund_order"), Say("Done")]
    conversation = (await shop(delivery="reference", profile=profile).run("Money back")).conversation

    [preload], [run] = otel.spans("warmloop.preload"), otel.spans("invoke_agent")
    assert preload.attributes["warmloop.preload.loaded"] == 2
    uses = [run.attributes[f"warmloop.run.preloads_{key}"] for key in ("used", "unused")]
    assert uses == [("refund_order",), ("refund_shipping",)]
    [event] = read_ledger(conversation).timeline
    assert event.text == "The profile loaded refund_order (used), refund_shipping (not used)."

    (tmp_path / "saved.json").write_text(conversation.to_json())
    assert main(["report", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row for row in rows if row and row[0].startswith("refund")] == [
        ["refund_order", "1", "1"],
        ["refund_shipping", "1", "0"],
    ]
