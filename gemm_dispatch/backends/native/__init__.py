"""Loads the extension, describes problems to it, and launches its plans."""
