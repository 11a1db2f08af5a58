"""MindSpore's weight files, strategy files and folders."""
