"""`fitgap fit`: looks at the images, writes a project that suits them, and runs it."""
