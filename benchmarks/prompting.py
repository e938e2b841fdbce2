"""`compare` and the chat against transformers' `generate`, on the same prompts, in one run.

python benchmarks/prompting.py compare --model HuggingFaceTB/SmolLM2-135M --task translation sentiment
python benchmarks/prompting.py chat --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch
import transformers
from playwright.sync_api import sync_playwright

from tercet.engine import hardware
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.sampler import Request, Sampler
from tercet.prompting.comparing import Experiment
from tercet.prompting.conversation import Conversation, Strategy
from tercet.prompting.tasks import load_task
from tercet.settings import CompareSettings

BATCH_SIZES = (16, 32, 64, 128)
STORY = "Write a long story about a lighthouse."
TOPICS = ("bees", "tides", "bread", "maps", "glass", "owls", "trains", "salt", "clouds", "clocks")
TURNS = [f"Tell me one interesting thing about {topic}." for topic in TOPICS]
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WATCH_REPLY = """() => {
  const replies = () => document.querySelectorAll("#log .bot .text"), earlier = replies().length;
  const meter = () => document.querySelector("#meter").textContent, before = meter();
  let start, first;
  document.addEventListener("keydown", () => start = performance.now(), {once: true, capture: true});
  window.timing = new Promise((resolve) => new MutationObserver((_, observer) => {
    if (replies().length > earlier) first ??= performance.now() - start;
    if (first && meter() !== before) { observer.disconnect(); resolve([first, performance.now() - start]); }
  }).observe(document.body, {subtree: true, childList: true, characterData: true}));
}"""


def timed(work, repeats):
    """The median seconds, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return median(times), result


def generate(model, tokenizer, prompts, batch_size, **options):
    """Greedy replies. Prompts are sorted by length, so that there is little padding."""
    order, replies = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        batch = tokenizer.pad({"input_ids": [prompts[index] for index in chosen]}, return_tensors="pt")
        output = model.generate(
            **batch.to(model.device), do_sample=False, pad_token_id=tokenizer.pad_token_id, **options
        )
        replies.update(zip(chosen, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True))
    return [replies[index] for index in range(len(prompts))]


def compare(flags, policy, plain, tokenizer):
    renderer = policy.renderer
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    line_ends = [token for token, piece in enumerate(pieces) if "\n" in piece]
    print("task, items, Tercet s, generate s (its best batch for each shot count), ratio, same replies, ratio by shots")
    for name in flags.task:
        task = load_task(name, flags.instruction)
        settings = CompareSettings(model=flags.model, task=name, limit=flags.limit, shots=flags.shots)

        def ours(task=task, settings=settings):
            experiment = Experiment(task, {flags.model: renderer}, settings, None)
            for _ in experiment.run(lambda _: policy):
                pass
            return experiment

        seconds, experiment = timed(ours, flags.repeats)
        best, same = [], 0
        for trial in experiment.trials:
            budget, prompts = trial.drafts[0].budget, [draft.prompt for draft in trial.drafts]
            stops = [*renderer.stop_ids, *(line_ends if budget.one_line or renderer.is_base else ())]

            def theirs(size, prompts=prompts, budget=budget, stops=stops):
                return generate(plain, tokenizer, prompts, size, max_new_tokens=budget.answer, eos_token_id=stops)

            sizes = dict.fromkeys(min(size, len(prompts)) for size in BATCH_SIZES)
            size = min(sizes, key=lambda size: timed(partial(theirs, size), 1)[0])
            taken, replies = timed(partial(theirs, size), flags.repeats)
            best.append((taken, size))
            tokens = [draft.request.tokens for draft in trial.drafts]
            same += sum(reply[: len(own)] == own for own, reply in zip(tokens, replies, strict=True))
        total = sum(taken for taken, _ in best)
        print(
            f"{name}, {len(experiment.items)}, {seconds:.2f}, {total:.2f} {[size for _, size in best]}, "
            f"{total / seconds:.1f}x, {same / experiment.total:.2f}",
            [f"{taken / outcome.seconds:.1f}" for (taken, _), outcome in zip(best, experiment.outcomes, strict=True)],
            flush=True,
        )


@contextmanager
def chat_page(flags):
    """`tercet chat` in a process of its own, open in Chromium."""
    command = [sys.executable, "-m", "tercet", "chat", "--model", flags.model, "--precision", flags.precision]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            address = next(line.split()[2] for line in server.stderr if line.startswith("Chat at"))
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS).new_page()
            page.goto(address)
            page.wait_for_timeout(3000)
            yield page
        finally:
            server.terminate()


def send(page, message):
    """Seconds from Enter to the reply's first text and to its last, as the page shows them; and its tokens."""
    page.get_by_label("Chat message").fill(message)
    page.evaluate(WATCH_REPLY)
    page.get_by_label("Chat message").press("Enter")
    first, last = page.evaluate("window.timing")
    used, _, prompt = (int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", page.inner_text("#meter")))
    page.wait_for_timeout(300)
    return first / 1000, last / 1000, prompt, used - prompt


def clear(page):
    page.get_by_role("button", name="Clear", exact=True).last.click()
    page.wait_for_timeout(500)


def first_tokens(policy):
    """Seconds to the first token of each turn of a conversation, from its text."""
    conversation, sampler, seconds = Conversation(), Sampler(policy), []
    strategy = Strategy(load_task("chat"), max_new_tokens=100)
    for message in TURNS:
        started = time.perf_counter()
        turn = conversation.next_turn(message, strategy, policy.renderer)
        sampler.add(turn.draft.request)
        sampler.step()
        seconds.append(time.perf_counter() - started)
        while sampler.step():
            pass
        turn.reply = turn.draft.text()
        conversation.add(turn)
    return seconds, turn.draft.prompt


def chat(flags, policy, plain, tokenizer):
    prompt = policy.renderer.prompt_ids([{"role": "user", "content": STORY}])
    seconds, request = timed(lambda: next(Sampler(policy).complete([Request(prompt, 256, 0)])), flags.repeats)
    count = len(request.tokens)
    whole = partial(generate, plain, tokenizer, [prompt], 1, max_new_tokens=count, min_new_tokens=count)
    theirs = count / timed(whole, flags.repeats)[0]
    print(f"tokens/s: generate {theirs:.1f}, sampler {count / seconds:.1f} ({count / seconds / theirs:.2f}x)")

    runs = [first_tokens(policy) for _ in range(flags.repeats)]
    first, tenth = (1000 * median(seconds[turn] for seconds, _ in runs) for turn in (0, -1))
    afresh, _ = timed(partial(generate, plain, tokenizer, [runs[0][1]], 1, max_new_tokens=1), flags.repeats)
    print(f"first token, ms: turn 1 {first:.0f}, turn 10 {tenth:.0f} ({len(runs[0][1])} tokens)", end="; ")
    print(f"turn 10 through generate {1000 * afresh:.0f}")

    with chat_page(flags) as page:
        speeds = []
        for _ in range(flags.repeats):
            _, last, _, tokens = send(page, STORY)
            speeds.append(tokens / last)
            clear(page)
        print(f"in the browser, tokens/s: {median(speeds):.1f} ({median(speeds) / theirs:.2f}x)")
        turns = [send(page, message) for message in TURNS]
        print(f"in the browser, first token of each turn, ms: {[round(1000 * turn[0]) for turn in turns]}", end=" ")
        print(f"({turns[-1][2]} tokens at the last)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["compare", "chat"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--task", nargs="+", default=["translation", "sentiment", "summarising"])
    parser.add_argument("--instruction")
    parser.add_argument("--shots", nargs="+", type=int, default=[0, 1, 5])
    parser.add_argument("--limit", type=int)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    policy = load_policy(flags.model, load_renderer(flags.model), flags.precision)
    plain = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=policy.dtype).to(hardware.device())
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with torch.inference_mode():
        {"compare": compare, "chat": chat}[flags.what](flags, policy, plain, tokenizer)


if __name__ == "__main__":
    main()
