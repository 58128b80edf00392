"""Times fitgap beside its peers. docs/speed.md has the method and the figures."""
