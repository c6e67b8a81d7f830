timezone: UTC
calendar: shifted
extract_end: 2021-12-31
tables:
  stays:
    # The data set has only days between events, so admissions are made up, and a stay ends after its last film.
    sql: |
      select patient_id as stay_id, patient_id, any_value(sex) as sex, count(icu_admission_offset) > 0 as intensive_care,
        timestamp '2020-03-01 08:00' + to_days((('0x' || patient_id)::bigint % 120)::int) as admitted_at,
        admitted_at + to_days(greatest(1 - min(admission_offset), 1)::int) as discharged_at
      from '../../data/chest_xrays/data.csv' where patient_id < 'b' group by patient_id
  images:
    sql: |
      select patient_id as stay_id, 4 - 24 * admission_offset as time, '../../data/chest_xrays/png/' || image_id || '.png' as path
      from '../../data/chest_xrays/data.csv'
    offset_unit: hours
values:
  sex: {f: female, m: male}
