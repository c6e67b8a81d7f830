"""Clinical reference data: units, analytes, code systems and risk indices. Nothing here reads a site's data."""
