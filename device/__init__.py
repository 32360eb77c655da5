"""The machine without verbs: CUDA, GPU and NIC topology, tensor eligibility."""
