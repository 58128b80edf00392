"""Parts of fitgap as programs, so that each is timed in a process of its own."""
