name: emergency-admission
predict_at: discharge       # from the emergency department, when its diagnoses are known
outcomes:
  admitted: {kind: column, known_after: 0d, description: Admitted to the hospital from the emergency department.}
features:
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  arrival: {kind: category, values: [ambulance, other]}
  temperature: {kind: number, unit: "[degF]"}
  pulse: {kind: number, unit: 1/min}
  respiratory_rate: {kind: number, unit: 1/min}
  systolic: {kind: number, unit: mmHg}
  spo2: {kind: number, unit: "%"}
subgroups: [sex, age]
card:
  intended_use: A worked example of moving a model to a hospital with its own codes. It is not for use in care.
  population: Visits to US emergency departments in the National Hospital Ambulatory Medical Care Survey of 2015.
