"""Attention and the gated delta rule over packed rows."""
