"""Errors, settings, cache geometry and memory descriptors."""
