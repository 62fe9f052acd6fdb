"""Plugs the ops into other libraries. Each module imports its own, and nothing else does."""
