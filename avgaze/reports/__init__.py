"""Score tables, the HTML report, metadata exports and the dataset catalog."""
