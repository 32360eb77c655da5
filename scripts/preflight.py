#!/usr/bin/env python3
"""`kvrail preflight`, with the same options, for an environment whose bin is not on the PATH."""

import sys

try:
    from kvrail.cli.main import app  # pyright: ignore[reportMissingImports]
except ModuleNotFoundError as error:
    print(f"{error}. Run `{sys.executable} -m pip install .` in kvrail's clone.", file=sys.stderr)
    sys.exit(2)

app(["preflight", *sys.argv[1:]], prog_name="kvrail")
