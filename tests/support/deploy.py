"""The files in deploy/, parsed."""

import json
import re

import yaml

from tests.support.servers import ROOT

FOLDER = ROOT / "deploy"


def alerts():
    groups = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard():
    return json.loads((FOLDER / "dashboard.json").read_text())


def queries():
    panels = dashboard()["panels"]
    return [query["expr"] for query in (*alerts(), *(t for p in panels for t in p["targets"]))]


def metrics_named():
    return {name for query in queries() for name in re.findall(r"vllm:\w+", query)}
