"""What `evaluate` compares: a model, with the examples before its prompts and the samples that it may choose from."""

from dataclasses import dataclass, replace
from random import Random

from tercet.data.loading import load
from tercet.data.records import Demonstration, Message, Prompt
from tercet.engine.choices import model_choices
from tercet.engine.models import load_renderer
from tercet.engine.renderer import Renderer
from tercet.messages import UserError
from tercet.settings import DataSettings, EvaluateSettings, SampleSettings

EXAMPLES_READ = 2000
PROMPTS_PER_DRAW = 24  # neighbours share their examples, which are then computed once


@dataclass
class Entrant:
    label: str
    sampling: SampleSettings
    renderer: Renderer
    shots: int
    examples: list[Demonstration]

    def ids(self, prompt: Prompt, index: int) -> list[int]:
        if not self.shots or prompt.raw:
            return self.renderer.as_one_text(self.renderer.ids_of(prompt))
        random = Random(f"{self.sampling.seed} {index // PROMPTS_PER_DRAW}")
        order = random.sample(self.examples, min(len(self.examples), 4 * self.shots))
        own = {prompt.split_key(), replace(prompt, split_group=None).split_key()}
        chosen = [one for one in order if not own & {one.split_key(), replace(one, split_group=None).split_key()}]
        turns: list[Message] = [
            turn for one in chosen[: self.shots] for turn in one.messages if turn["role"] != "system"
        ]
        system = [turn for turn in prompt.conversation() if turn["role"] == "system"]
        rest = [turn for turn in prompt.conversation() if turn["role"] != "system"]
        return self.renderer.as_one_text(self.renderer.prompt_ids([*system, *turns, *rest]))


def _options(name: str, settings: EvaluateSettings) -> tuple[str, int, int]:
    """'MODEL?best_of=4&shots=5' as (model, best of, shots)."""
    location, _, query = name.partition("?")
    counts = {"best_of": settings.best_of, "shots": 0}
    for key, _, count in (option.partition("=") for option in query.split("&") if query):
        if key not in counts or not count.isdecimal() or (key == "best_of" and not int(count)):
            raise UserError(f"{name}: a model may be followed by ?best_of=N, ?shots=N or ?best_of=N&shots=N")
        counts[key] = int(count)
    if counts["best_of"] > 1 and not settings.reward:
        raise UserError("best-of-n needs --reward")
    if counts["shots"] and not settings.examples:
        raise UserError("shots need --examples, some demonstrations to draw them from")
    return location, counts["best_of"], counts["shots"]


def load_entrants(settings: EvaluateSettings) -> list[Entrant]:
    named, entrants = [_options(name, settings) for name in settings.model], []
    examples: list[Demonstration] = []
    if most := max(shots for *_, shots in named):
        examples = list(load(DataSettings(data=settings.examples, limit=EXAMPLES_READ), "demonstrations")[0])
        if len(examples) < most:
            raise UserError(f"{most} shots need {most} demonstrations, and --examples has {len(examples)}")
    for location, best_of, shots in named:
        for stage, model in reversed(model_choices([location]).items()):  # a run's in the order of training
            label = stage if stage == location or len(named) == 1 else f"{location}: {stage}"
            label += f", {shots}-shot" * bool(shots) + f", best of {best_of}" * (best_of > 1)
            sampling = SampleSettings(
                model=model,
                data=settings.data,
                max_new_tokens=settings.max_new_tokens,
                temperature=settings.temperature or float(best_of > 1),  # greedy samples would all be the same
                seed=settings.seed,
                best_of=best_of,
                reward=settings.reward if best_of > 1 else None,
            )
            entrants.append(Entrant(label, sampling, load_renderer(model, settings.max_length), shots, examples))
    return entrants
