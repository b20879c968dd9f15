"""What all our library nodes share."""

from typing import Any

from dace import nodes


class SavedByPublicName(nodes.LibraryNode):
    """Files outlive our module layout, so they name a node's class as `sdfg_mma.nodes` exports it."""

    def to_json(self, parent: Any) -> dict[str, Any]:
        saved: dict[str, Any] = super().to_json(parent)
        if type(self).__module__.startswith("sdfg_mma."):  # and not a user's subclass
            saved["classpath"] = f"sdfg_mma.nodes.{type(self).__name__}"
        return saved
