# SHIM fitgap.serving.model -> fitgap.serving.predict and fitgap.serving.requests
from fitgap.serving.predict import Model
from fitgap.serving.requests import as_array, read_pixels

__all__ = ["Model", "as_array", "pixels_of"]
pixels_of = read_pixels
