"""Programs whose sizes vary. A few variants serve all sizes, each compiled for bounds when it is first needed."""
