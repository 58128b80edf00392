from fitgap.data.sources.builtin import real_or_denoised  # noqa: F401  # SHIM denoised -> builtin
