"""Reading data files, and writing results in the format of the input.

`reading.read` and `exporting.export_results` are the entry points. Each module in `formats`
defines a `FileFormat`, and `registry.FORMATS` lists them. Nothing here imports JAX.
"""
