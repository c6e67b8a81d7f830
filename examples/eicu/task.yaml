name: icu-death-24h
predict_at: admission + 24h
cohort: {age: {min: 18}}
outcomes:
  # A stay here is the time in the ICU, and many patients die on a ward after it.
  died: {kind: column, known_after: 30d, description: Death before leaving hospital.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  reason_for_admission: {kind: text, required: false}
  creatinine: {kind: last, unit: mg/dL, range: [0.1, 30]}
  bun: {kind: last, unit: mg/dL, range: [1, 250]}
  sodium: {kind: last, unit: mmol/L, range: [100, 180]}
  bicarbonate: {kind: last, unit: mmol/L, range: [2, 60]}
  glucose: {kind: last, unit: mg/dL, range: [10, 2000]}
  platelets: {kind: last, unit: 10*3/uL, range: [1, 2000]}
  wbc: {kind: last, unit: 10*3/uL, range: [0.05, 500]}
  lactate: {kind: last, unit: mmol/L, range: [0.1, 40], required: false}
  albumin: {kind: last, unit: g/dL, range: [0.5, 7], required: false}
  potassium: {kind: flag, unit: mmol/L, normal: [3.5, 5.1]}
  hemoglobin: {kind: flag, unit: g/dL, normal: [12, 17]}
  pulse: {kind: last, unit: 1/min, range: [10, 300]}
  pulse_trend: {kind: trend, measurement: pulse, unit: 1/min, range: [10, 300]}
  map: {kind: last, unit: mmHg, range: [10, 250]}
  map_trend: {kind: trend, measurement: map, unit: mmHg, range: [10, 250]}
  respiratory_rate: {kind: last, unit: 1/min, range: [1, 90]}
  spo2: {kind: last, unit: "%", range: [40, 100]}
subgroups: [sex, age, ethnicity]
comparators: [apache]
card:
  intended_use: A worked example of shipping a model. It is not for use in care.
  population: Adults still in intensive care at 24 hours, in the eICU demo's hospitals in the Midwest or with no region.
  limitations: Trained on a few hundred stays with a made-up calendar.
