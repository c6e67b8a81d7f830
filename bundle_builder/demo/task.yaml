name: demo-deterioration
predict_at: admission + 24h
cohort: {age: {min: 18}}
outcomes:
  deteriorated: {kind: column, description: Synthetic deterioration before discharge.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  reason_for_visit: {kind: text, required: false}
  creatinine: {kind: last, unit: mg/dL, range: [0.1, 30]}
  lactate: {kind: last, unit: mmol/L, range: [0.1, 40], required: false}
  hemoglobin: {kind: flag, unit: g/dL, normal: [12, 17]}
  pulse: {kind: trend, unit: 1/min, range: [20, 300], required: false}
subgroups: [sex, age]
card:
  intended_use: A demonstration on synthetic patients. It says nothing about real ones.
