"""Zero-, one- and few-shot prompt templates, and their comparison."""

from tercet.prompting.comparing import compare
from tercet.prompting.conversation import ask

__all__ = ["ask", "compare"]
