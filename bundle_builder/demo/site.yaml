# The receiving site has its own column names, units and codes.
timezone: Europe/London
extract_end: 2025-03-31
tables:
  stays:
    file: exports/visits.csv
    columns:
      stay_id: Visit
      patient_id: MRN
      admitted_at: Arrived
      discharged_at: Left
      sex: Gender
      reason_for_visit: Complaint
      deteriorated: Escalated
  measurements:
    file: exports/results.csv
    columns: {patient_id: MRN, name: Test, value: Result, unit: Units, time: Drawn, available_at: Resulted}
  codes:
    - file: exports/problems.csv
      columns: {patient_id: MRN, code: Problem, time: Recorded}
      constants: {system: problem}
    - sql: select MRN as patient_id, 'formulary' as system, Item as code, Given as time from 'exports/drugs.csv'
measurements:
  creatinine: {names: [CREA]}
  hemoglobin: {names: [HB]}
  lactate: {names: [LACT]}
  pulse: {names: [HR]}
values:
  sex: {F: female, M: male}
