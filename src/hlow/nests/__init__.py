"""Each fusion as loop nests over affine indices: what it computes, before any choice of how."""
