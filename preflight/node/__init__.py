"""Live checks of this node."""
