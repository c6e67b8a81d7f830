name: readmission-30d
predict_at: discharge
cohort:
  disposition: {exclude: [11, 13, 14, 19, 20, 21]}  # died, or went to a hospice
outcomes:
  # The data set has no dates, only this column. With dates, use {kind: readmission, within: 30d}.
  readmitted: {kind: column, known_after: 30d, description: Readmission within 30 days.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  race: {kind: category, values: [Caucasian, AfricanAmerican, Hispanic, Asian, Other], required: false}
  admission: {kind: category, values: [emergency, urgent, elective, other]}
  discharged_to: {kind: category, values: [home, home care, nursing, rehabilitation, hospital, other]}
  time_in_hospital: {kind: number}
  num_lab_procedures: {kind: number}
  num_procedures: {kind: number}
  num_medications: {kind: number}
  number_outpatient: {kind: number}
  number_emergency: {kind: number}
  number_inpatient: {kind: number}
  charlson: {kind: charlson}
subgroups: [sex, age, race]
comparators: [lace]
card:
  intended_use: A worked example of the two readmission studies' design. It is not for use in care.
  population: Stays of patients with diabetes at 130 US hospitals, 1999 to 2008.
