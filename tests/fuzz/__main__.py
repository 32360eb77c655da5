import sys
import tempfile
from pathlib import Path

import atheris

from tests import fuzz

with atheris.instrument_imports(include=["kvrail"]):
    from tests.fuzz.targets import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(fuzz.__doc__)
target = TARGETS[sys.argv[1]]
# libFuzzer never returns, so the folder stays, with any input that failed.
corpus = Path(tempfile.mkdtemp(prefix=f"kvrail-fuzz-{sys.argv[1]}-"))
for number, seed in enumerate(target.seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
flags = ["-max_total_time=60", "-timeout=10", f"-artifact_prefix={corpus}/", *sys.argv[2:]]
atheris.Setup([sys.argv[0], *flags, str(corpus)], target.run)
atheris.Fuzz()
