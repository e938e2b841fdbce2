"""Prompt patterns: ways to word a request, which combine with any number of examples."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pattern:
    system: str = ""
    before: str = ""  # around the message
    after: str = ""
    opening: str = ""  # the reply's first words: a small model follows a begun reply where it ignores a request
    cue: str = ""  # what ends the model's working, and begins its answer
    once: bool = False  # the next message answers the model, and goes as it is

    def wrap(self, message: str) -> str:
        return self.before + message + self.after


NONE = Pattern()


def make_pattern(name: str, persona: str = "", context: str = "", style: str = "") -> Pattern:
    role = f"You are {persona.strip().rstrip('.')}." if persona.strip() else ""
    return {
        "none": NONE,
        "persona": Pattern(system=f"{role} {context.strip()}".strip()),
        "ask-first": Pattern(
            after="\n\nDo not answer yet. First ask me up to three questions that would help you.",
            opening="Before I answer, I have some questions for you:\n1.",
            once=True,
        ),
        "outline": Pattern(
            after="\n\nFirst give an outline of three short points. Then write the full text.",
            opening="Outline:\n1.",
            cue="Full text:",
        ),
        "summarise": Pattern(after="\n\nSummarise the text above in one short sentence.", opening="In short,"),
        "rewrite": Pattern(before=f"Rewrite this text in {style.strip()}:\n\n"),
        "step-by-step": Pattern(
            after="\n\nReason step by step, then give the answer.", opening="Let's think step by step.", cue="Answer:"
        ),
    }[name]
