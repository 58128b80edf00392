"""Values that earlier releases gave a name."""

START = "from fitgap.tracking.stream import main; main()"
