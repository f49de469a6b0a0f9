"""Parsing of delimited text, workbooks and Parquet files into tables.

`reader.find_tables` locates the header and returns a `table.RawTable`, and `columns.read_columns`
converts its cells. What the columns mean is decided in the package `dialects`.
"""
