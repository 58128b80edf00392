from fitgap.data.siblings.search import find_links  # noqa: F401  # SHIM links -> search
