"""Runs a plan on the host. Its native code is kernel IR like the rest, so nobody needs a C compiler."""
