from fitgap.commands.project import delivered_study  # noqa: F401  # SHIM commands.delivery -> commands.project
