"""The models of site.yaml and of the reading plan, and the standard table layouts."""
