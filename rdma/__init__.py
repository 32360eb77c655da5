"""Verbs: ports, the memory registry and queue pairs."""
