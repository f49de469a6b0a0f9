"""Tables of scores with confidence intervals and published results."""
