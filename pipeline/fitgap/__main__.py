"""Makes `python -m fitgap` the same as the `fitgap` command."""

from fitgap.cli import main

main()
