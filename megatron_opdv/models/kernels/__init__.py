"""The layers' kernels: attention and the gated delta rule over packed rows, and small fused functions."""
