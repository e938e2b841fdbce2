"""What every stage shares: loading and saving, the renderer, packed batches, the sampler and the loop."""
