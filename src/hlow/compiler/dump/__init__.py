"""Shows the stages of a compilation: as files, and as a log."""
