name: icu-death-24h-labs
predict_at: admission + 24h
cohort: {age: {min: 18}}
outcomes:
  died: {kind: column, known_after: 30d, description: Death before leaving hospital.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  creatinine: {kind: last, unit: mg/dL, range: [0.1, 30], loinc: [2160-0]}
  bun: {kind: last, unit: mg/dL, range: [1, 250], loinc: [3094-0]}
  sodium: {kind: last, unit: mmol/L, range: [100, 180], loinc: [2951-2]}
  potassium: {kind: last, unit: mmol/L, range: [1, 10], loinc: [2823-3]}
  bicarbonate: {kind: last, unit: mmol/L, range: [2, 60], loinc: [1963-8]}
  glucose: {kind: last, unit: mg/dL, range: [10, 2000], loinc: [2345-7]}
  hemoglobin: {kind: last, unit: g/dL, range: [2, 25], loinc: [718-7]}
  platelets: {kind: last, unit: 10*3/uL, range: [1, 2000], loinc: [777-3]}
  wbc: {kind: last, unit: 10*3/uL, range: [0.05, 500], loinc: [6690-2]}
  lactate: {kind: last, unit: mmol/L, range: [0.1, 40], loinc: [2524-7], required: false}
subgroups: [sex]
card:
  intended_use: A worked example of moving a model between two databases. It is not for use in care.
  population: Adults still in intensive care at 24 hours, in the eICU demo.
