"""Low-rank adapters: what they are, which modules get them, and their Megatron layers."""
