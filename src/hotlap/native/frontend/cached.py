"""The two operators that a captured decoder has beside ONNX's own."""

from hotlap.native.frontend.graph import Part
from hotlap.native.frontend.importer import Importer
from hotlap.native.key_values import CACHES, COUNTS

DOMAIN = "hotlap"


class DecoderImporter(Importer):
    def parts(self) -> list[Part]:
        self.convert(self.node.op_type)
        return self.made

    def Linear(self, x: str, weights: str) -> str:
        """By weights as torch keeps them, [columns, width]."""
        self.weights(weights)
        return self.add("Linear", x, weights=weights, transposed=True)

    def CachedAttention(self, query: str, key: str, value: str, *bias: str) -> str:
        settings = {name: self.attribute(name) for name in ("layer", "is_cross", "layout")}
        cache = CACHES[settings["is_cross"]]
        self.add("Remember", key, value, cache, COUNTS, **settings)
        return self.add("CachedAttention", query, cache, COUNTS, *bias, **settings, scale=self.attribute("scale"))
