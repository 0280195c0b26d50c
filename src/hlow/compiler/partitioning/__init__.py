"""From a program with shardings to the program of one device. Shardy and XLA make every decision."""
