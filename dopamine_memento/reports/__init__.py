"""Statistics, tables and figures, from run directories alone."""
