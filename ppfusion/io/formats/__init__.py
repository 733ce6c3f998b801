"""One module for each file format. Each defines a `FileFormat` that the registry lists."""
