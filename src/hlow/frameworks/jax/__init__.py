"""`hlow.jit`, and the PJRT plug-in."""
