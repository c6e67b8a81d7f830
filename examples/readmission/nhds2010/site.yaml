timezone: UTC
calendar: shifted
extract_end: 2012-01-01
tables:
  stays:
    # There are no patient ids, and no dates but the month of discharge. The row's id spreads stays over the month.
    sql: |
      select id as stay_id, id as patient_id,
        make_date(2010, dc_month, 1) + to_minutes(id * 7919 % 40320) as discharged_at,
        discharged_at - to_days(care_days) as admitted_at,
        age, sex, race, adm_type, care_days, dc_status, dc_status = 'long_term' as long_term_care
      from '../../data/nhds2010/discharges.csv.gz' where region = 'northeast' and age_unit = 'years'
  codes:
    # The survey pads short codes with a dash.
    sql: |
      select id as stay_id, if(name like 'dx%', 'icd9cm', 'icd9pcs') as system, name[-2:]::int as position,
        rtrim(code, '-') as code
      from (unpivot '../../data/nhds2010/discharges.csv.gz' on columns('^(dx|pc)\d\d$') into name name value code)
      where region = 'northeast' and age_unit = 'years'
values:
  adm_type: {not_stated: null, newborn: null}
edges:
  windows: [0h]
