#!/bin/bash
# usage: demo.sh
#
# Serves a small model with a prefill engine, a decode engine and vllm-router, all on loopback,
# sends it prompts, and stops them again. It installs what it needs into
# ${KVRAIL_CACHE:-~/.cache/kvrail}: the stock vLLM if there is a GPU, and a CPU build if not.
set -euo pipefail
. "$(dirname "$0")/environment.sh"

if has_gpu; then use_environment gpu; else use_environment cpu; fi
exec python "$ROOT/scripts/demo.py"
