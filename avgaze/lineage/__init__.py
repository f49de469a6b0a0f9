"""The lineage graph, which links each result to its inputs, and the queries on it."""
