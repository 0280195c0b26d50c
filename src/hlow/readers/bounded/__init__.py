"""XLA's bounded sizes, turned into the symbols of `hlo.sizes`.

XLA writes every array at its bound, and infers the real sizes from the parameters and from the ops that set
them. So a reader builds the module at the bounds, with the nodes of `markers`, and `inference` does the rest.
"""
