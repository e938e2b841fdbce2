"""HTML for the pages. All text is escaped here, since Gradio renders tags even with Markdown off."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from tokenizers.decoders import DecodeStream

from tercet.data.records import Message, assistant, user
from tercet.prompting.conversation import Turn


def text(content: str, kind: str = "text") -> str:
    # Line ends as entities, or Gradio would strip the lines' indentation.
    return f'<div class="{kind}">{escape(content)}</div>'.replace("\n", "&#10;")


def reply(turn: Turn) -> str:
    if turn.is_withheld:
        return text("(withheld: the moderation classifier flagged this reply)", "note")
    is_over = turn.is_settled or turn.draft.is_cancelled
    return text(turn.reply) if turn.reply else text("(no reply)" if is_over else "…", "note")


def log(turns: Iterable[Turn]) -> list[Message]:
    messages = []
    for turn in turns:
        notes = [] if turn.score is None else [f"reward {turn.score:+.2f}"]
        notes += [f"best of {len(turn.drafts)}"] if turn.rivals and turn.reply else []
        notes += ["cut off at the token limit"] if turn.draft.is_cut and turn.reply else []
        messages += [
            user(text(turn.message)),
            assistant(reply(turn) + (text(" · ".join(notes), "note") if notes else "")),
        ]
    return messages


def conversation(messages: list[Message]) -> str:
    return "".join(text(message["role"], "note") + text(message["content"]) for message in messages)


def meter(done: int, total: int, label: str) -> str:
    return f'<label class="meter"><progress value="{done}" max="{total}"></progress>{escape(label)}</label>'


def context(turn: Turn) -> str:
    sent, room = len(turn.draft.prompt), turn.draft.renderer.context
    used = len(turn.draft.request.prompt) + len(turn.draft.request.tokens)
    label = f"{used:,} of {room:,} tokens of context; the prompt took {sent:,}"
    for count, name in zip(turn.left_out, ("earlier turn", "example"), strict=True):
        label += f"; {count} {name}{'s' * (count > 1)} left out" if count else ""
    return meter(used, room, label)


def tokens(turn: Turn) -> str:
    """The exact prompt, with a colour for each token. Tokens that make one character between them share one."""
    renderer, decoder = turn.draft.renderer, DecodeStream(skip_special_tokens=False)
    backend = getattr(renderer.tokenizer, "backend_tokenizer", None)
    spans = []
    for token in turn.draft.prompt:
        piece = decoder.step(backend, token) if backend else renderer.tokenizer.decode([token])
        if piece:
            kind = ' class="control"' if token in renderer.control_ids else ""
            spans.append(f'<span title="{token}"{kind}>{escape(piece)}</span>')
    return f'<div class="tokens">{"".join(spans)}</div>'


def table(cells: Sequence[Sequence[Any]], kind: str = "") -> str:
    """The first row is the header."""
    header, *body = ([escape(str(cell)) for cell in line] for line in cells)
    rows = [f"<tr><th>{'</th><th>'.join(header)}</th></tr>"]
    rows += [f"<tr><td>{'</td><td>'.join(line)}</td></tr>" for line in body]
    return f'<div class="scrolls {kind}"><table>{"".join(rows)}</table></div>'
