"""The parts of sorts and FFTs that are the same code on any machine."""
