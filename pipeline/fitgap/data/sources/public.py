from fitgap.data.sources.builtin import IDX_FILES, SAMPLE_FOLDER  # noqa: F401  # SHIM public -> builtin
