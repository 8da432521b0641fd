"""Megatron's transformer layers as we configure them, with a file for each kind of layer."""
