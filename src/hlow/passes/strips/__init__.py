"""Strip mining: huge intermediates are made and used a strip at a time, in a loop."""
