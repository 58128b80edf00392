from fitgap.config.recipe import DEFAULT_ENCODER as ENCODER  # noqa: F401  # SHIM commands.pace.ENCODER -> config.recipe.DEFAULT_ENCODER
