"""The Rank page as a step of a run."""

import time
from pathlib import Path

from tercet.chat_ui.app import build_app, launch
from tercet.chat_ui.services import Services
from tercet.engine.models import load_renderer
from tercet.files import write_jsonl
from tercet.messages import UserError, progress, say
from tercet.reward_model.labeller import prompts_to_rank
from tercet.settings import ChatSettings, RankingSettings, build

LAST_WORD_SECONDS = 2  # for the page to confirm the last judgement


def rank_on_page(settings: RankingSettings, folder: Path, port: int | None) -> int:
    """Serve the pages until every prompt has been judged, and return the number of rankings in `folder`."""
    renderer = load_renderer(settings.model, settings.max_length)
    prompts = {str(prompt.record.conversation()): prompt.record for prompt in prompts_to_rank(settings, renderer)}
    write_jsonl(folder / "to_rank.jsonl", (prompt.as_json() for prompt in prompts.values()))
    values = {name: getattr(settings, name) for name in ("model", "samples_per_prompt", "max_new_tokens", "precision")}
    chat = build(ChatSettings, values | {"data": folder / "to_rank.jsonl", "feedback": folder, "port": port})
    services = Services(chat)
    app, counts = build_app(services, to_rank=True), services.feedback.counts
    say(f"Rank the replies at {launch(app, chat)}; Ctrl-C pauses, and the same command goes on from there")
    try:
        with progress("ranked", len(prompts), "prompt") as bar:
            while bar.n < len(prompts):
                time.sleep(0.2)
                bar.update(sum(counts.values()) - bar.n)
        time.sleep(LAST_WORD_SECONDS)
    finally:
        app.close(verbose=False)
    if not counts["rankings"]:
        raise UserError(f"no prompt was ranked; delete {folder / 'skipped.jsonl'} to see the skipped ones again")
    return counts["rankings"]
