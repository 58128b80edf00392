from fitgap.data.sources.decoding import parallel_map  # noqa: F401  # SHIM packing -> decoding
