"""What JAX's tools ask of the plug-in: text, costs, memory, traces and serialised executables."""
