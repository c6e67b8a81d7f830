timezone: UTC
calendar: shifted
extract_end: 2012-01-01
tables:
  stays:
    # There are no dates or hospitals. Encounter ids give the order, and the later stays play the site.
    sql: |
      select encounter_id as stay_id, patient_nbr as patient_id,
        timestamp '1999-01-01' + to_seconds(encounter_id * 0.7) as discharged_at,
        discharged_at - to_days(time_in_hospital) as admitted_at,
        regexp_extract(age, '\d+')::int + 5 as age, gender as sex, race, discharge_disposition_id as disposition,
        coalesce(['emergency', 'urgent', 'elective'][admission_type_id], 'other') as admission,
        case when disposition = 1 then 'home' when disposition in (6, 8) then 'home care'
          when disposition in (3, 4, 15, 24) then 'nursing' when disposition = 22 then 'rehabilitation'
          when disposition in (2, 5, 23, 28) then 'hospital' else 'other' end as discharged_to,
        time_in_hospital, num_lab_procedures, num_procedures, num_medications,
        number_outpatient, number_emergency, number_inpatient, readmitted = '<30' as readmitted,
        admission = 'elective' as planned, number_emergency as emergency_visits
      from '../../data/diabetes130/diabetic_data.csv.gz' where encounter_id < 180000000
    missing: ["?"]
  codes:
    # The published file has lost the leading zeros of its ICD-9 codes.
    - sql: |
        select encounter_id as stay_id, name[-1] as position,
          regexp_replace(regexp_replace(code, '^(\d)\b', '0\1'), '^(\d\d)\b', '0\1') as code
        from (unpivot '../../data/diabetes130/diabetic_data.csv.gz' on diag_1, diag_2, diag_3 into name name value code)
      constants: {system: icd9cm}
      missing: ["?"]
    - sql: |
        select encounter_id as stay_id, code
        from (unpivot '../../data/diabetes130/diabetic_data.csv.gz'
          on metformin, repaglinide, nateglinide, glimepiride, glipizide, glyburide, pioglitazone, rosiglitazone, acarbose, insulin
          into name code value dose)
        where dose <> 'No'
      constants: {system: drug}
values:
  sex: {Unknown/Invalid: null}
edges:
  windows: [0h]
