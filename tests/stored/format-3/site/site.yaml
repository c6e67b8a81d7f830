timezone: UTC
extract_end: '2023-06-30'
tables:
  stays:
  - file: stays.parquet
  measurements:
  - file: measurements.parquet
  codes:
  - file: codes.parquet
edges:
  embedder: temporal
dictionaries:
- file: items.parquet
