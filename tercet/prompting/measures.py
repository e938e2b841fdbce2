"""How near an answer is to the accepted ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

WRAPPING = ".,;:!?\"'`*“”‘’«»。 "  # noqa: RUF001
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def normalised(text: str) -> str:
    """Without letter case, odd spacing, or the quotes and punctuation around it. Signs and accents stay."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())
    return plain.rstrip(WRAPPING).lstrip(WRAPPING.removeprefix(".")) or plain  # .5 is not 5


def exact_match(answer: str, accepted: Sequence[str]) -> float:
    return float(normalised(answer) in map(normalised, accepted))


def token_f1(answer: str, accepted: Sequence[str]) -> float:
    """The harmonic mean of word precision and recall, against the accepted answer that gives the most."""
    given, *others = (Counter(WORD.findall(normalised(text))) for text in (answer, *accepted))
    overlaps = [2 * (given & other).total() / max(1, given.total() + other.total()) for other in others]
    return max([exact_match(answer, accepted), *overlaps])
