"""The command line: parsing and display, and no conversion logic."""
