name: discharge-and-death
predict_at: each_image
outcomes:
  still_in: {kind: discharge, after: 3d, description: Still in hospital three days after the film.}
  died: {kind: death, within: 3d, given: not still_in, description: "Death, among those whose stay ends by then."}
features:
  film: {kind: image}
  age: {kind: number, range: [0, 120]}
  sex: {kind: category, values: [female, male]}
  lactate: {kind: last, unit: mmol/L, range: [0.1, 40], required: false}
card:
  intended_use: A demonstration on synthetic stays and synthetic pictures. It says nothing about real patients.
