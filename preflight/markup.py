"""Builds HTML and SVG as a tree, so that no text can become markup."""

from xml.etree.ElementTree import Element, SubElement

from ..core.log import printable


def add(parent: Element, tag: str, text: str = "", css: str = "", **attributes: object) -> Element:
    """`css` is the class. An underscore in an attribute's name stands for a hyphen."""
    names = {name.replace("_", "-"): printable(str(value)) for name, value in attributes.items()}
    element = SubElement(parent, tag, names | ({"class": css} if css else {}))
    element.text = printable(text)
    return element
