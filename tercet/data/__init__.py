"""Records, the readers that make them, held-out splits and the starter set."""
