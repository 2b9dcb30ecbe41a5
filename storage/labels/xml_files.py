"""Safe parsing of XML label files."""

import re
from typing import cast
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from fastpyr.storage.labels.paths import LabelPath

DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def parse_xml(path: LabelPath, root_tag: str) -> Element:
    """Return the root element. All tags are in lower case and without a namespace."""
    content = path.read_bytes().lstrip()
    # Expat refuses multibyte encodings other than UTF-8 and UTF-16, so Python decodes the file.
    declaration = DECLARED_ENCODING.match(content)
    document = content.decode(declaration[1].decode()) if declaration else content
    try:
        root = cast(Element, ElementTree.fromstring(document))
    except DefusedXmlException:
        raise ValueError("it declares XML entities, which are never expanded") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != root_tag:
        raise ValueError(f"expected <{root_tag}> as the root; got <{root.tag}>")
    return root


def get_required_text(element: Element, path: str) -> str:
    if (text := element.findtext(path)) is None:
        raise ValueError(f"<{path}> is missing")
    return text
