name: transfusion-48h
predict_at: admission + 48h
cohort: {age: {min: 18}}
outcomes:
  transfusion: {kind: event, within: 7d, description: The first red-cell transfusion of the stay.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  race: {kind: category, values: [white, black, hispanic, other]}
  reason_for_visit: {kind: text, required: false}
  hemoglobin: {kind: flag, unit: g/dL, normal: [12, 17]}
  platelets: {kind: flag, unit: 10*3/uL, normal: [150, 400]}
  wbc: {kind: flag, unit: 10*3/uL, normal: [4, 11]}
  creatinine: {kind: flag, unit: mg/dL, normal: [0.5, 1.2]}
  bun: {kind: flag, unit: mg/dL, normal: [6, 20]}
  sodium: {kind: flag, unit: mmol/L, normal: [135, 145]}
  potassium: {kind: flag, unit: mmol/L, normal: [3.5, 5.1]}
  bicarbonate: {kind: flag, unit: mmol/L, normal: [22, 30]}
  glucose: {kind: flag, unit: mg/dL, normal: [70, 140]}
  lactate: {kind: flag, unit: mmol/L, normal: [0.5, 2], required: false}
  temperature: {kind: trend, unit: Cel, range: [25, 45], required: false}
  map: {kind: trend, unit: mmHg, range: [10, 250], required: false}
  spo2: {kind: trend, unit: "%", range: [40, 100], required: false}
  pulse: {kind: trend, unit: 1/min, range: [10, 300], required: false}
# The study's design matches controls one to one. With so few events that discards most of the cohort:
# training: {balance: match, match: {features: [age, sex, race]}}
subgroups: [sex]
card:
  intended_use: A worked example of the transfusion study's design. It is not for use in care.
  population: Adults still in hospital 48 hours after admission to intensive care, in the eICU demo.
