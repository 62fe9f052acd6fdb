"""Chooses the kernel for a problem, and remembers the choice."""
