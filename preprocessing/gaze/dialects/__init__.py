"""Conversion of tables to gaze recordings.

A dialect is the set of column names and conventions of one kind of table, such as a Tobii Pro Lab
export. `registry.DIALECTS` lists all of them in the order in which they are tried.

To support a tracker that exports a table with one header row, add a `dialect.Dialect` to
`registry.TRACKER_DIALECTS`. Put any rules that need code in `export_rules`. A format that is not a
single table belongs in the package `trackers`.
"""
