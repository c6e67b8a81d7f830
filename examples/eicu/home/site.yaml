timezone: UTC
calendar: shifted
extract_end: 2100-01-01
tables:
  stays:
    # eICU has no dates, only minutes from ICU admission. Each hospital stay gets a made-up start.
    sql: |
      select patientunitstayid as stay_id, uniquepid as patient_id,
        timestamp '2000-01-01' + to_minutes(patienthealthsystemstayid * 7919 % 40000000 - hospitaladmitoffset) as admitted_at,
        admitted_at + to_minutes(unitdischargeoffset) as discharged_at,
        age, gender as sex, ethnicity, apacheadmissiondx as reason_for_admission,
        hospitaldischargestatus as died, predictedhospitalmortality as apache
      from '../../data/eicu_demo/patient.csv.gz'
      join '../../data/eicu_demo/hospital.csv.gz' using (hospitalid)
      left join (from '../../data/eicu_demo/apachePatientResult.csv.gz' where apacheversion = 'IVa') using (patientunitstayid)
      where coalesce(region, 'unknown') in ('Midwest', 'unknown')
    missing: [-1]
  measurements:
    # A row sums up the hour that starts at its time, so it is known when that hour ends.
    sql: select *, time / 3600 + 1 as hour from '../../data/eicu_demo/hourly_labs_and_vitals.parquet'
    columns: {time: hour}
    offset_unit: hours
    wide: [crea, bun, na, k, bicar, glu, hgb, plt, wbc, lact, alb, hr, map, resp, o2sat]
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
  albumin: {names: [alb]}
  pulse: {names: [hr]}
  respiratory_rate: {names: [resp]}
  spo2: {names: [o2sat]}
values:
  died: {Expired: yes, Alive: no}
edges:
  embedder: temporal
  windows: [0h, 2h, 8h]
