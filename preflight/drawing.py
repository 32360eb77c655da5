"""The topology as SVG: GPUs on the left, ports on the right, and the chosen rails between them."""

from typing import NamedTuple
from xml.etree.ElementTree import Element

from .findings import Finding
from .machine import Machine, SeenGpu
from .markup import add
from .places import Box, Members, sort_into_places
from .report import Report

_WIDTH = 920
_INSET = 12
_TITLE = 26
_CARD_WIDTH, _CARD_HEIGHT, _GAP = 290, 46, 8
_GPU_X = 2 * _INSET
_PORT_X = _WIDTH - 2 * _INSET - _CARD_WIDTH
_CHARS = 46


class _Card(NamedTuple):
    name: str
    detail: str
    idle: bool
    aliases: tuple[str, ...] = ()


def draw(parent: Element, machine: Machine, report: Report) -> None:
    svg = add(parent, "svg", role="img", aria_label="GPUs, NICs and the rails between them")
    drawing = _Drawing(svg, machine, report)
    top = 1
    for socket, switches in sort_into_places(machine).items():
        top = drawing.socket(socket, switches, top) + _INSET
    drawing.rails()
    svg.set("viewBox", f"0 0 {_WIDTH} {top}")


class _Drawing:
    def __init__(self, svg: Element, machine: Machine, report: Report) -> None:
        self._svg, self._machine, self._report = svg, machine, report
        self._rails = [
            (name, port, path)
            for name, gpu in report.gpus.items()
            for port, path in (gpu.rails or {}).items()
        ]
        self._middles: dict[str, int] = {}

    def socket(self, box: Box, switches: dict[Box, Members], top: int) -> int:
        """Returns where it ends."""
        frame = self._frame(box, "socket", 1, top)
        bottom = top + _TITLE
        for switch, members in switches.items():
            bottom = self._switch(switch, members, bottom) + _GAP
        frame.set("height", str(bottom + _INSET - _GAP - top))
        return bottom + _INSET - _GAP

    def rails(self) -> None:
        failed = {(one.memory, one.port) for one in self._report.trials if not one.verified}
        left, right = _GPU_X + _CARD_WIDTH, _PORT_X
        middle = (left + right) // 2
        labels = {}
        for gpu, port, path in self._rails:
            start, end = self._middles.get(gpu), self._middles.get(port)
            if start is None or end is None:
                continue
            kind = (
                "failed" if (gpu, port) in failed else "near" if path in ("PIX", "PXB") else "far"
            )
            curve = f"M{left} {start}C{middle} {start} {middle} {end} {right} {end}"
            line = add(self._svg, "path", css=f"rail {kind}", d=curve)
            add(line, "title", f"{gpu} to {port}: {path or 'unknown path'}")
            labels.setdefault(start, {})[path or "unknown"] = None
        for y, paths in labels.items():
            add(self._svg, "text", ", ".join(paths), "path", x=left + _GAP, y=y - _GAP)

    def _switch(self, box: Box, members: Members, top: int) -> int:
        frame = self._frame(box, "switch", _INSET, top)
        gpus = [self._gpu_card(gpu) for gpu in members.gpus]
        ports = [card for nic in members.nics for card in self._port_cards(nic)]
        step, rows = _CARD_HEIGHT + _GAP, max(len(gpus), len(ports))
        for x, cards in ((_GPU_X, gpus), (_PORT_X, ports)):
            first = top + _TITLE + (rows - len(cards)) * step // 2
            for row, card in enumerate(cards):
                self._card(card, x, first + row * step)
        frame.set("height", str(_TITLE + rows * step))
        return top + _TITLE + rows * step

    def _frame(self, box: Box, css: str, x: int, top: int) -> Element:
        frame = add(self._svg, "rect", css=css, x=x, y=top, width=_WIDTH - 2 * x, rx=8)
        add(self._svg, "text", box.label, f"{css}-name", x=x + _INSET, y=top + 18)
        return frame

    def _card(self, card: _Card, x: int, y: int) -> None:
        faults = self._faults(card)
        css = faults[0].severity if faults else "idle" if card.idle else ""
        group = add(self._svg, "g", css=f"card {css}")
        add(group, "title", " | ".join([card.detail, *(fault.message for fault in faults)]))
        add(group, "rect", x=x, y=y, width=_CARD_WIDTH, height=_CARD_HEIGHT, rx=6)
        add(group, "text", _shortened(card.name, 18), "name", x=x + 10, y=y + 19)
        add(group, "text", _shortened(card.detail, _CHARS), "detail", x=x + 10, y=y + 36)
        if faults:
            badge = faults[0].code + (f" +{len(faults) - 1}" if faults[1:] else "")
            add(group, "text", _shortened(badge, 24), "badge", x=x + _CARD_WIDTH - 10, y=y + 19)
        self._middles[card.name] = y + _CARD_HEIGHT // 2

    def _faults(self, card: _Card) -> list[Finding]:
        names = {card.name, *card.aliases}
        grave = (one for one in self._report.findings if one.severity != "info")
        return [one for one in grave if names & set(one.subject.split(", "))]

    def _gpu_card(self, gpu: SeenGpu) -> _Card:
        known = (gpu.details.name, gpu.details.pci_address) if gpu.details else ()
        facts = (None if gpu.visible else "hidden", *known)
        return _Card(gpu.name, " · ".join(filter(None, facts)), idle=not gpu.visible)

    def _port_cards(self, nic: str) -> list[_Card]:
        used = {port for _, port, _ in self._rails} | {one.port for one in self._report.trials}
        cards = []
        for port in (port for port in self._machine.ports if port.device == nic):
            gid_index = self._report.ports[port.name].gid_index
            facts = (
                "not passed in" if port.device_file_problem else port.state,
                port.rate_gbps and f"{port.rate_gbps:g} Gb/s",
                port.link_layer,
                gid_index is not None and f"GID {gid_index}",
            )
            detail = " · ".join(str(fact) for fact in facts if fact)
            cards.append(_Card(port.name, detail, bool(used) and port.name not in used, (nic,)))
        return cards or [_Card(nic, "", idle=bool(used) and nic not in used)]


def _shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else text[: chars - 1] + "…"
