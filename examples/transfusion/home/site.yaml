timezone: UTC
calendar: shifted
extract_end: 2100-01-01
tables:
  stays:
    # eICU has no dates, only minutes from ICU admission. Each hospital stay gets a made-up start.
    sql: |
      select patientunitstayid as stay_id, uniquepid as patient_id,
        timestamp '2000-01-01' + to_minutes(patienthealthsystemstayid * 7919 % 40000000 - hospitaladmitoffset) as admitted_at,
        admitted_at + to_minutes(hospitaldischargeoffset) as discharged_at,
        age, gender as sex, ethnicity as race, apacheadmissiondx as reason_for_visit
      from '../../data/eicu_demo/patient.csv.gz'
  measurements:
    # A row sums up the hour that starts at its time, so it is known when that hour ends.
    sql: select *, time / 3600 + 1 as hour from '../../data/eicu_demo/hourly_labs_and_vitals.parquet'
    columns: {time: hour}
    offset_unit: hours
    wide: [crea, bun, na, k, bicar, glu, hgb, plt, wbc, lact, temp, map, o2sat, hr]
  codes:
    - file: ../../data/eicu_demo/diagnosis.csv.gz
      columns: {stay_id: patientunitstayid, code: diagnosisstring, time: diagnosisoffset}
      constants: {system: problem}
      hierarchy: "|"
      offset_unit: minutes
    - file: ../../data/eicu_demo/treatment.csv.gz
      columns: {stay_id: patientunitstayid, code: treatmentstring, time: treatmentoffset}
      constants: {system: treatment}
      hierarchy: "|"
      offset_unit: minutes
    - file: ../../data/eicu_demo/medication.csv.gz
      columns: {stay_id: patientunitstayid, code: drughiclseqno, time: drugstartoffset, available_at: drugorderoffset}
      constants: {system: hicl}
      offset_unit: minutes
measurements:
  creatinine: {names: [crea]}
  sodium: {names: [na]}
  potassium: {names: [k]}
  bicarbonate: {names: [bicar]}
  glucose: {names: [glu]}
  hemoglobin: {names: [hgb]}
  platelets: {names: [plt]}
  lactate: {names: [lact]}
  temperature: {names: [temp]}
  spo2: {names: [o2sat]}
  pulse: {names: [hr]}
values:
  race: {Caucasian: white, African American: black, Asian: other, Native American: other, Other/Unknown: other}
outcomes:
  transfusion:
    sql: |
      select patientunitstayid as stay_id, intakeoutputoffset as time, intakeoutputentryoffset as available_at
      from '../../data/eicu_demo/intakeOutput.csv.gz'
      where regexp_matches(celllabel, '(?i)rbc|red blood') and cellvaluenumeric > 0
    offset_unit: minutes
edges:
  # eICU holds nothing from before the ICU, so its three windows divide the first 48 hours.
  embedder: temporal
  windows: [0h, 4h, 24h]
