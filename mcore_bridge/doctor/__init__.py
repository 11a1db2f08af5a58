"""`mcore-bridge doctor`: tells what a machine has, and tries whether it works."""
