"""One module for each command, which calls the library with its options."""
