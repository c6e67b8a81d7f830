name: icu-from-film
predict_at: each_image
outcomes:
  intensive_care: {kind: column, description: The patient is in intensive care at some time in the stay.}
features:
  film: {kind: image}
  sex: {kind: category, values: [female, male]}
card:
  intended_use: A worked example of the imaging path. It is not for use in care.
  limitations: Many films were taken in intensive care and show its lines and tubes, so this is no early warning.
