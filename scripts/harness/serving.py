"""`vllm bench serve` through vllm-router, at several request rates."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .lineup import MEDIUM, ON_CPU, SHORT, Lineup, Pair, new_prompt, show
from .servers import Router, running

_RATES = (0.5, 1, 2) if ON_CPU else (2, 5, 8)
_SECONDS = 20
_PROMPT, _ANSWER = (SHORT, 16) if ON_CPU else (MEDIUM // 2, 64)
_PANELS = {"ttft": "Time to first token", "itl": "Time between tokens"}
_FIGURES = [f"{which}_{name}_ms" for name in _PANELS for which in ("median", "p99")]


def run(lineup: Lineup, pairs: dict[str, Pair], plot: Path | None) -> None:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in pairs}
    routers = [lineup.router(name, pair) for name, pair in pairs.items()]
    with running(*routers):
        for pair, router in zip(pairs.values(), routers, strict=True):
            # Or the first rate's p99 would be that of connecting.
            with lineup.turn_of(pair):
                router.complete(new_prompt(_PROMPT), max_tokens=_ANSWER)
        for seed, rate in enumerate(_RATES):
            for (name, pair), router in zip(pairs.items(), routers, strict=True):
                with lineup.turn_of(pair):
                    # Pairs may share a prefill engine, which would have the prompts cached.
                    pair.prefill.http.post("/reset_prefix_cache")
                    results[name].append(figures := _serve(lineup.folder, router, rate, seed))
                show(f"{name}, {rate} requests a second", figures)
    if plot:
        _draw(results, plot)


def _serve(folder: Path, router: Router, rate: float, seed: int) -> dict[str, float]:
    file, prompts = folder / "result.json", int(rate * _SECONDS)
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"),
        *("--base-url", router.url, "--model", "model", "--tokenizer", folder),
        *("--dataset-name", "random", "--random-input-len", _PROMPT),
        *("--random-output-len", _ANSWER, "--ignore-eos", "--seed", seed),
        *("--request-rate", rate, "--num-prompts", prompts),
        *("--save-result", "--result-filename", file),
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode or (result := json.loads(file.read_text()))["completed"] != prompts:
        sys.exit(f"not all requests were served:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return {name: round(result[name], 2) for name in _FIGURES}


def _draw(results: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    grid: Any = figure.subplots(1, len(_PANELS))
    for axes, (metric, title) in zip(grid, _PANELS.items(), strict=True):
        for colour, (name, rows) in enumerate(results.items()):
            for which, line in (("median", "o-"), ("p99", "o--")):
                values = [row[f"{which}_{metric}_ms"] for row in rows]
                axes.plot(_RATES, values, line, color=f"C{colour}", label=f"{name}, {which}")
        axes.set(title=title, xlabel="requests a second", ylabel="ms", xticks=_RATES, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
