"""One module for each command. A command parses its flags, calls one function and shows the report."""
