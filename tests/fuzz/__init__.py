"""Fuzzes kvrail's own parsers with atheris.

python -m tests.fuzz {ticket,message,tcp,paste} [-max_total_time=60] [other libFuzzer flags]
"""
