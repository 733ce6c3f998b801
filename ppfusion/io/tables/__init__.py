"""Tables in text files and workbooks.

`cells` parses rows into blocks, `sections` separates the data from titles and notes, and `layout`
finds the labels and the orientation. `rows` lays a result out for writing.
"""
