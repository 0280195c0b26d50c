"""Every decision about a kernel, as data. Nothing here generates code."""
