"""Delivers risks to other systems: the `Scorer`, its HTTP service with CDS Hooks, and FHIR and HL7 files."""
