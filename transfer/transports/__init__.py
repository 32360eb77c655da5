"""The ways to read a peer's memory, behind one interface."""
