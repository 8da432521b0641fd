"""The gradient's reduction and AdamW, on the device or in host memory."""
