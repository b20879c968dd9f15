"""Reading HTML and SVG back, as a browser would."""

from html.parser import HTMLParser
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


class Page(HTMLParser):
    """The tags, the text and the table rows of a value's HTML."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.text, self.rows, self._in_cell = [], "", [], False
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._in_cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        if self._in_cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def parsed(picture):
    """Also holds it to shapes and text, all within its frame."""
    root = ElementTree.fromstring(picture._repr_svg_().encode())
    assert {element.tag.removeprefix(SVG) for element in root.iter()} <= {"svg", "title", "g", "rect", "path", "text"}
    for x, y, width, height in map(bounds, root.iter(f"{SVG}rect")):
        assert 0 <= x <= x + width <= int(root.get("width")) and 0 <= y <= y + height <= int(root.get("height"))
    return root


def groups(root, *kinds):
    return [group for group in root.iter(f"{SVG}g") if group.get("class") in kinds]


def tooltip(group):
    return group.find(f"{SVG}title").text


def texts(element):
    return [text.text for text in element.iter(f"{SVG}text")]


def bounds(rectangle):
    return [float(rectangle.get(name)) for name in ("x", "y", "width", "height")]


def boxes(group):
    return [bounds(rectangle) for rectangle in group.findall(f"{SVG}rect")]
