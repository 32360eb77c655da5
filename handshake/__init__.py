"""The control plane: messages, tickets and leases."""
