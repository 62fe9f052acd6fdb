"""Quantised tensors, and the torch ops that make and read them."""
