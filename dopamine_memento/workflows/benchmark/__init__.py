"""`benchmark`: how fast the product is on this machine, beside its limits and its peers."""
