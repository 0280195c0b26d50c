"""What the schedules of sorts, FFTs and factorisations need to know on any machine."""
