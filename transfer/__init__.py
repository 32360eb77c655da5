"""The transfer engine, usable without vLLM."""
