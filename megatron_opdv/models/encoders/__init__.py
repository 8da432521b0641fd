"""Vision encoders: those on Megatron's layers, and a wrapper for any of transformers' own."""
