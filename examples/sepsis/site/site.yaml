# What `init --exports` drafted, once confirmed. The lines with a comment were written or changed afterwards.
timezone: UTC               # the dates are made up
calendar: shifted           # likewise
extract_end: 2030-01-01     # every stay has ended
tables:
  stays:
    - file: exports/encounters.csv
      columns:
        patient_id: MRN
        stay_id: ENC_CSN
        admitted_at: ICU_IN_DTTM
        discharged_at: ICU_OUT_DTTM
        age: AGE_YRS
        sex: GENDER
  measurements:
    - file: exports/labs.csv
      columns: {name: COMPONENT_NAME, value: ORD_VALUE, time: RECORDED_DTTM, stay_id: ENC_CSN, unit: REFERENCE_UNIT}
    - file: exports/vitals.csv
      columns: {time: RECORDED_DTTM, stay_id: ENC_CSN}
      wide: [PULSE, TEMP_C, MAP_MMHG, RR, SPO2]
  codes:
    - file: exports/orders.csv
      columns: {code: PROC_CODE, stay_id: ENC_CSN, time: RECORDED_DTTM}
      constants: {system: test}     # the same codes as home's, so the same name
measurements:
  pulse: {names: [PULSE]}
  temperature: {names: [TEMP_C], unit: c}
  map: {names: [MAP_MMHG], unit: mmhg}
  respiratory_rate: {names: [RR]}
  spo2: {names: [SPO2]}
  creatinine: {names: ["CREATININE, SERUM"]}
  bun: {names: [UREA NITROGEN]}
  wbc: {names: [WBC COUNT]}
  lactate: {names: [LACTIC ACID]}
values:
  sex: {M: male, F: female}
outcomes:
  sepsis:
    - file: exports/sepsis_registry.csv
      columns: {time: ONSET_DTTM, stay_id: ENC_CSN}
edges:
  windows: [0h, 4h, 8h]     # there are no codes from before the stay
