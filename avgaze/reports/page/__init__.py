"""The view models of `reports/index.html`, which the files in `templates/` render."""
