"""Zero-, one- and few-shot prompt templates."""
