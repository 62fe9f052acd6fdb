"""`QuantizedTensor`, and how checkpoints and modules hold one."""
