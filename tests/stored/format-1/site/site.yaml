timezone: UTC
extract_end: '2023-06-30'
tables:
  stays: stays.parquet
  measurements: measurements.parquet
  codes: codes.parquet
edges:
  embedder: temporal
