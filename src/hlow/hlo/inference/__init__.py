"""Shape inference: the rule of each op in the table."""
