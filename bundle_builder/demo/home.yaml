# Home keeps its data in the standard layout, so it has nothing to map.
timezone: America/Chicago
extract_end: 2025-03-31
tables:
  stays: stays.parquet
  measurements: measurements.parquet
  codes: codes.parquet
