"""Programs whose sizes vary. A few variants serve all sizes, each compiled when it is first needed."""
