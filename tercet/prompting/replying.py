"""Stream a model's reply to a templated prompt."""

from collections.abc import Iterator, Sequence
from secrets import randbits

from tercet.engine.networks import Policy
from tercet.engine.sampler import Request, Sampler
from tercet.prompting.tasks import Task
from tercet.prompting.templates import Pair, fitted_prompt

TURN_MARKERS = ("\nUser:", "\nAssistant:")


def stream_reply(
    policy: Policy, task: Task, shots: int, history: Sequence[Pair], text: str, max_new_tokens: int, temperature: float
) -> Iterator[str]:
    """Yield the reply so far after each token. The model runs only while the caller keeps asking."""
    renderer = policy.renderer
    max_new_tokens = min(max_new_tokens, renderer.context // 2)
    if task.instruction:  # earlier turns would act as examples, and zero-shot would not be zero-shot
        history = ()
    prompt, ids = fitted_prompt(task, shots, history, text, renderer, renderer.context - max_new_tokens)
    # A base model never stops by itself: it goes on to invent the next example or turn.
    markers = ("\n",) if prompt.raw else TURN_MARKERS if renderer.is_base else ()
    request = Request(ids, max_new_tokens, temperature, seed=randbits(32))
    sampler = Sampler(policy)
    sampler.add(request)
    while not request.done:
        sampler.step()
        reply = renderer.decode(request.tokens)
        for marker in markers:
            if marker in reply:
                reply = reply.partition(marker)[0]
                sampler.cancel(request)
        yield reply.strip() if request.done else reply.strip().rstrip("\ufffd")  # half a character so far
