"""One reply to a templated prompt, from its first request to its finished text."""

import re
from dataclasses import dataclass, replace

from tercet.engine.renderer import Renderer
from tercet.engine.sampler import Request
from tercet.prompting.templates import Template

NEXT_EXAMPLE = re.compile(r"\n[^\n]* =>")


@dataclass
class Budget:
    answer: int  # tokens
    working: int = 0  # tokens before the pattern's cue
    one_line: bool = False  # the answer ends with its first line


class Draft:
    """Run `request`; then, while `proceed()` is true, run the new `request`.

    A pattern with a cue takes two. The model does its working; the cue is added, and the model answers.
    """

    def __init__(self, template: Template, message: str, renderer: Renderer, first: Request, budget: Budget):
        self.template, self.message, self.renderer, self.budget = template, message, renderer, budget
        self.prompt = first.prompt
        self.written = template.pattern.opening  # the reply before this request's tokens
        self.is_cancelled = False
        self.is_working = bool(template.pattern.cue)
        may_end_early = self.is_working or budget.one_line or renderer.is_base
        limit = budget.working if self.is_working else budget.answer
        self.request = replace(first, max_new_tokens=limit, until=self._has_ended if may_end_early else None)

    def proceed(self) -> bool:
        if not self.is_working or self.is_cancelled:
            return False
        self.written = f"{self.text()}\n\n{self.template.pattern.cue}"
        self.is_working = False
        prompt = self.template.render(self.message, self.renderer, self.written)
        spare = 0 if self.budget.one_line else self.budget.working - len(self.request.tokens)
        room = min(self.budget.answer + spare, self.renderer.context - len(prompt))
        self.request = replace(self.request, prompt=prompt, max_new_tokens=room, tokens=[], stopped=False)
        self.request.done = room < 1 or self.is_cancelled
        return True

    def cancel(self) -> None:
        self.is_cancelled = self.request.done = True

    @property
    def is_cut(self) -> bool:
        """Whether the reply ran into its token limit."""
        request = self.request
        is_full = len(request.tokens) >= request.max_new_tokens and not self.is_working
        return is_full and not request.stopped and not self._has_ended(request.tokens)

    def text(self) -> str:
        """The whole reply so far."""
        text = (self.written + self.cut(self.request.tokens)[0]).strip()
        return text if self.request.done else text.rstrip("\ufffd")  # half a character so far

    def answer(self) -> str:
        """The reply without the words that the pattern wrote, and without any working."""
        return self.cut(self.request.tokens)[0].strip()

    def _has_ended(self, tokens: list[int]) -> bool:
        return self.cut(tokens)[1]

    def cut(self, tokens: list[int]) -> tuple[str, bool]:
        """The tokens as text, up to where the reply ends; and whether it does."""
        pattern, renderer = self.template.pattern, self.renderer
        is_free = self.is_working or pattern.once  # a list of steps or questions takes several lines
        markers = self.template.end_markers(renderer, is_free)
        text = renderer.decode(list(tokens), raw=True)
        start = len(text) - len(text.lstrip())
        ends = [text.find(marker, start if pattern.cue and not self.is_working else 0) for marker in markers]
        if is_free and renderer.is_base and (invented := NEXT_EXAMPLE.search(text)):
            ends.append(invented.start())
        if self.is_working:
            ends.append(text.lower().find(f"\n{pattern.cue.lower()}"))
        elif self.budget.one_line:
            ends.append(text.find("\n", start))
        end = min((end for end in ends if end >= 0), default=None)
        return text[:end], end is not None
