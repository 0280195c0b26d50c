"""How each kernel runs, as data. Nothing here generates code."""
