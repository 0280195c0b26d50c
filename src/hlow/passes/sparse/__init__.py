"""Arrays that differ from another, or from zero, in a few places. Work on them costs only those places."""
