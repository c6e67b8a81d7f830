name: discharge-to-long-term-care
predict_at: discharge
cohort:
  age: {min: 18}
  dc_status: {exclude: [dead, not_stated, alive_NOS]}
outcomes:
  # The survey does not follow patients, so it has no readmissions. This outcome stands in, to sweep over 15 codes.
  long_term_care: {kind: column, description: Discharge to a long-term care institution.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  adm_type: {kind: category, values: [emergency, urgent, elective]}
  care_days: {kind: number}
  charlson: {kind: charlson}
subgroups: [sex, age, race]
card:
  intended_use: A worked example of the sweep over the first k codes. It is not for use in care.
  population: Adults discharged alive from hospitals in the US Northeast in 2010.
