"""From rows to a step's batch: order, decoding, responses and packing."""
