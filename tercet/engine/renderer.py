"""Conversations to token ids. Every stage and the chat use this, so they cannot disagree."""

import re
from collections.abc import Callable, Iterable
from itertools import takewhile

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tercet.data.records import Message, Prompt, Unusable, assistant, user
from tercet.engine.packing import Group

# For models without a template. It needs no new tokens, so there are no new embeddings to learn.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\nAssistant:' }}{% endif %}"
)
TURN_MARKERS = ("\nUser:", "\nAssistant:", "\nSystem:")
# A Unicode noncharacter. Put inside a control token's spelling, it makes the halves encode as plain text.
BREAK = "\ufdd0"


class Renderer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, context: int, stop_ids: Iterable[int] = (), has_encoder: bool = False
    ):
        self.tokenizer = tokenizer
        self.has_encoder = has_encoder  # the prompt goes to an encoder, as in T5
        self.context = context  # the most tokens in a prompt and its reply
        self.is_base = not tokenizer.chat_template
        self._start = [i for i in tokenizer.encode("a")[:1] if i == tokenizer.bos_token_id]
        if self.is_base:
            tokenizer.chat_template = "{{ bos_token }}" * len(self._start) + PLAIN_TEMPLATE
        added = tokenizer.added_tokens_decoder
        self.control_ids = {i for i, token in added.items() if token.special} | {*tokenizer.all_special_ids}
        spellings = [text for text in tokenizer.convert_ids_to_tokens(sorted(self.control_ids)) if text[1:]]
        self._before_control = re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings))}))(.)", re.DOTALL)

        # What the template puts around a reply, and which token closes it.
        opened = self._render([user("?")], reply_follows=True)
        before, _, self._tail = self._render([user("?"), assistant("REPLY")]).rpartition("REPLY")
        self._lead = before[len(opened) :] if before.startswith(opened) else ""
        closing = [i for i in self._continue(self._tail) if i in self.control_ids]
        self.end_id: int = closing[0] if closing else tokenizer.eos_token_id
        self.stop_ids = {self.end_id, tokenizer.eos_token_id, *stop_ids}

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """The conversation so far, up to where the assistant's reply begins."""
        return self._encode(self._render(messages, reply_follows=True))

    def text_ids(self, text: str) -> list[int]:
        """Plain text to be continued, with no template."""
        return self._start + self._encode(self._escape(text))

    def ids_of(self, prompt: Prompt, opening: str = "") -> list[int]:
        """`opening` is the start of the reply, written for the model."""
        ids = self.text_ids(str(prompt.prompt)) if prompt.raw else self.prompt_ids(prompt.conversation())
        if opening:
            ids += self._continue((" " if prompt.raw else self._lead) + self._escape(opening))
        return [*ids, self.tokenizer.eos_token_id] if self.has_encoder else ids

    def as_one_text(self, ids: list[int]) -> list[int]:
        """For prompting a base model, which takes an end token between turns for the start of another document."""
        start = len(self._start)
        return (
            ids[:start] + [i for i in ids[start:] if i != self.end_id] if self.is_base and not self.has_encoder else ids
        )

    def exchange(self, messages: list[Message], replies: list[str]) -> Group:
        """A prompt and its replies, each closed as the template closes it: what a reward model reads."""
        opened = self._render(messages, reply_follows=True)
        endings = []
        for reply in replies:
            whole = self._render([*messages, assistant(reply)])
            rebuilt = self._lead + self._escape(reply) + self._tail
            # Encoded apart from the prompt, so that no token spans the two.
            endings.append(self._continue(whole[len(opened) :] if whole.startswith(opened) else rebuilt))
        return Group(self._encode(opened), endings)

    def demonstration(self, messages: list[Message], on_cut: Callable[[], None] | None = None) -> list[Group]:
        """Sequences that train each reply after the very prompt that it would have in a chat.

        Turns share one sequence, unless the template rewrites old turns. With `on_cut`, they end with the last
        whole reply that fits the context: one that was cut short would teach not to stop.
        """
        groups: list[Group] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index:
                continue
            turn = self.exchange(messages[:index], [message["content"]])
            reply = self.until_end(turn.replies[0])
            if on_cut and not groups:
                self.check_fits(len(turn.prompt) + len(reply))
            elif on_cut and len(turn.prompt) + len(reply) > self.context:
                on_cut()
                break
            so_far = groups[-1].prompt + groups[-1].replies[0] if groups else []
            if so_far and turn.prompt[: len(so_far)] == so_far:
                between = turn.prompt[len(so_far) :]
                start = len(groups[-1].replies[0])
                groups[-1].untrained.update(range(start, start + len(between)))
                groups[-1].replies[0] += between + reply
            else:
                groups.append(Group(turn.prompt, [reply]))
        return groups

    def until_end(self, reply_ids: list[int]) -> list[int]:
        """A reply as a model would write it: with its end token, and nothing that the template puts after that."""
        return [*takewhile(lambda token: token != self.end_id, reply_ids), self.end_id]

    def add_stops(self, tokens: int | list[int] | None) -> None:
        """Those of a model's generation config."""
        self.stop_ids |= self.control_ids.intersection(tokens if isinstance(tokens, list) else [tokens])

    def decode(self, reply_ids: list[int], raw: bool = False) -> str:
        """The reply as text, without its stop token."""
        ids = reply_ids[:-1] if reply_ids and reply_ids[-1] in self.stop_ids else reply_ids
        text = self.tokenizer.decode([self.end_id, *ids], clean_up_tokenization_spaces=False)
        text = text.removeprefix(self.tokenizer.decode([self.end_id]))  # it kept any leading space
        return text if raw else text.removeprefix(self._lead)

    def own_turn(self, reply_ids: list[int]) -> tuple[str, bool]:
        """The reply as text, and whether it was cut: a base model does not stop, but invents the next turn."""
        whole = text = self.decode(reply_ids)
        for marker in TURN_MARKERS if self.is_base else ():
            text = text.partition(marker)[0]
        return text, text != whole

    def check_fits(self, tokens: int, reserved: int = 0) -> None:
        if tokens + reserved > self.context:
            reply = f", counting --max-new-tokens {reserved}" if reserved else ""
            raise Unusable(f"more than {self.context} tokens{reply} (--max-length, or the model's context)")

    def _escape(self, text: str) -> str:
        text.encode()  # raises on half a character, which JSON can hold and no tokenizer takes
        return self._before_control.sub(rf"\1{BREAK}", text)

    def _render(self, messages: list[Message], reply_follows: bool = False) -> str:
        escaped = [{"role": turn["role"], "content": self._escape(turn["content"])} for turn in messages]
        try:
            return self.tokenizer.apply_chat_template(escaped, add_generation_prompt=reply_follows, tokenize=False)
        except TemplateError as error:
            raise Unusable(f"turns that the chat template refuses: {error}") from None

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode(self, text: str) -> list[int]:
        first, _, rest = text.partition(BREAK)
        return self._plain(first) + (self._continue(rest) if rest else [])

    def _continue(self, text: str) -> list[int]:
        """Encode text that follows other text. After a control token, no tokenizer adds its opening space."""
        return [i for piece in text.split(BREAK) for i in self._plain(self.tokenizer.eos_token + piece)[1:]]
