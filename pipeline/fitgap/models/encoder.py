# SHIM fitgap.models.encoder -> fitgap.models.pretrained
from fitgap.models.pretrained import Encoder, Preprocessor, load_with_preprocessor

__all__ = ["Encoder", "Feed", "fed_network"]
Feed, fed_network = Preprocessor, load_with_preprocessor
