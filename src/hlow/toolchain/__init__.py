"""LLVM and the linkers: from IR text to object files, libraries and addresses in this process."""
