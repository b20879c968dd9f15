"""What all our library nodes share."""

import html
from typing import Any

from dace import nodes


class SavedByPublicName(nodes.LibraryNode):
    """Files outlive our module layout, so they name a node's class as `sdfg_mma.nodes` exports it."""

    def to_json(self, parent: Any) -> dict[str, Any]:
        saved: dict[str, Any] = super().to_json(parent)
        if type(self).__module__.startswith("sdfg_mma."):  # and not a user's subclass
            saved["classpath"] = f"sdfg_mma.nodes.{type(self).__name__}"
        if "<" in self.label + self.name:  # DaCe's viewer pastes this into a script, which "</script>" would end
            saved["escaped"], saved["label"] = True, html.escape(saved["label"])
            saved["attributes"] |= {key: html.escape(getattr(self, key)) for key in ("label", "name")}
        return saved

    @classmethod
    def from_json(cls, json_obj: dict[str, Any], context: Any = None) -> Any:
        node = super().from_json(json_obj, context)
        if json_obj.get("escaped"):
            node.label, node.name = html.unescape(node.label), html.unescape(node.name)
        return node
