{% macro render_sources(sources, indent="    ") %}
{% for source in sources %}
{% for note in source.notes %}
{{ indent }}# {{ note | replace("\n", " ") | quoted | trim('"') }}
{% endfor %}
#?{{ indent }}- {% if source.sql %}sql: {{ source.sql | quoted }}  # unsure{% else %}file: {{ source.file | quoted }}{% if source.caveat %}  # unsure: {{ source.caveat }}{% endif %}{% endif +%}
#?{{ indent }}  columns: {{ flow(source.headers) }}{% if source.uncertain_columns %}  # unsure: {{ source.uncertain_columns | map("quoted") | map("trim", '"') | join(", ") }}{% endif +%}
{% if source.wide %}
#?{{ indent }}  wide: {{ flow(source.wide) }}{% if source.caveat %}  # unsure{% endif +%}
{% endif %}
{% for key, value in source.settings.items() %}
#?{{ indent }}  {{ key }}: {{ flow(value) }}  # unsure
{% endfor %}
{% if source.ignore %}
#?{{ indent }}  ignore: {{ flow(source.ignore) }}  # unsure: make sure that none is the time when a row became known
{% endif %}
{% endfor %}
{% endmacro %}
# yaml-language-server: $schema=site.schema.json
# Where this hospital's data is, and what its own names mean, for the model {{ task.name | quoted }}.
# Paths are relative to this file. `site-adapter check` says what is still wrong.
{% if draft %}
# Lines that start with `#?` are guesses. Read each, above all those marked unsure, and delete the two characters.
{% endif %}

timezone:                 # of times that carry no offset, such as America/Chicago
extract_end:              # the last day with complete follow-up, such as 2025-06-30
{% if draft and draft.has_synthetic_dates %}
#?calendar: shifted
{% endif %}

{% if home_systems %}
# Home has vocabularies of its own: {{ home_systems | quoted }}. If you use the same codes, give them that `system`.
{% endif %}
{% if draft and draft.warehouse %}
# Check that the stays are of the kind that the model is for. By default, they are admissions to hospital.
{% if draft.admission_types %}
# The data has these kinds of admission: {{ draft.admission_types | quoted }}.
# To choose another, add it to `source`, like admission: ICU_ADMISSION, discharge: ICU_DISCHARGE, stay_column: icustay_id
{% endif %}
#?source: {{ flow(draft.warehouse) }}{% if draft.admission_types | length > 1 %}  # unsure: the kind of admission{% endif +%}
{% elif draft %}
tables:
{% if "stays" not in draft.tables %}
  # No file has an id for each stay with its admission and discharge. data_request.md names each table's columns.
  # stays: {file: visits.csv, columns: {stay_id: CSN, patient_id: MRN, admitted_at: In, discharged_at: Out}}
{% endif %}
{% for name, sources in draft.tables.items() %}
#?  {{ name }}:
{{ render_sources(sources) -}}
{% endfor %}
{% for chunk in draft.unused_files | batch(4) %}
  # No guess for {{ chunk | quoted }}
{% endfor %}
{% if draft.unreadable_files %}
  # Not readable as tables: {{ draft.unreadable_files | quoted }}
{% endif %}
{% else %}
tables:
  # example_files/ shows the standard layout. For other column names, write a table like this:
  #   stays: {file: visits.csv, columns: {stay_id: CSN, patient_id: MRN}}
  stays: stays.csv
{% if measurements %}
  # If each measurement has a column of its own: {file: vitals.csv, wide: [HR, Temp]}
  measurements: measurements.csv
{% endif %}
{% if reads_codes %}
  codes: codes.csv
{% endif %}
{% endif %}
{% if draft and draft.dictionaries %}
#?dictionaries:
{{ render_sources(draft.dictionaries, "  ") -}}
{% elif reads_codes %}
# The model knows your own codes by their words. Map a `description` column of codes, or name a file:
# dictionaries: [{file: items.csv, columns: {code: ItemId, description: Label}}]
{% endif %}
{% if measurements %}

# Your names for each measurement. If the rows give no unit, add yours: {names: [CREA], unit: umol/L}
measurements:
{% for name in measurements %}
{% if draft and name in draft.measurements %}
{% set measurement = draft.measurements[name] %}
#?  {{ flow(name) }}: {names: {{ flow(measurement.names) }}{% if measurement.unit %}, unit: {{ flow(measurement.unit) }}{% endif %}}
{%- if measurement.labels or measurement.caveats or measurement.duplicates %}  #{% endif %}
{%- if measurement.labels %} {{ measurement.labels | map("quoted") | join(", ") }}{% endif %}
{%- if measurement.duplicates %} (in another file: {{ measurement.duplicates | map("quoted") | join(", ") }}){% endif %}
{%- if measurement.caveats %} unsure: {{ measurement.caveats | join("; ") | quoted | trim('"') }}{% endif +%}
{% else %}
  # {{ flow(name) }}: {names: []}
{% endif %}
{% endfor %}
{% if draft and draft.measurements | length < measurements | length %}
{% for chunk in draft.unmatched_names | batch(10) %}
  # Other names, commonest first: {{ chunk | quoted }}
{% endfor %}
{% endif %}
{% endif %}

# Your words for each category, like sex: {F: female, M: male, U: null}. null means missing.
values:
{% for column, value_map in (draft.values.items() if draft else ()) if value_map.mapping %}
#?  {{ flow(column) }}: {{ flow(value_map.mapping) }}{% if not value_map.is_certain %}  # unsure{% endif +%}
{% endfor %}
{% for column, value_map in (draft.values.items() if draft else ()) if value_map.unmapped %}
  # No guess for {{ value_map.unmapped | sort | quoted }} in {{ column | quoted }}
{% endfor %}
{% for column, feature in task.column_features.values() if feature.kind == "category" %}
  # {{ column | quoted }} takes {{ feature.values | quoted }}
{% endfor %}
{% for name in task.events %}

# The event that predictions count from, with time, and patient_id or stay_id.
events:
{% if draft and name in draft.events %}
#?  {{ flow(name) }}:
{{ render_sources(draft.events[name]) -}}
{% else %}
  # {{ flow(name) }}: {file: {{ name }}.csv, columns: {patient_id: MRN, time: Started}}
{% endif %}
{% endfor %}
{% if events %}

# Each outcome's events, with time, and patient_id or stay_id.
outcomes:
{% for name in events %}
{% if draft and name in draft.outcomes %}
#?  {{ flow(name) }}:
{{ render_sources(draft.outcomes[name]) -}}
{% else %}
  # {{ flow(name) }}: {file: events.csv, columns: {patient_id: MRN, time: Started}}
{% endif %}
{% endfor %}
{% endif %}

{% if task.features.values() | selectattr("counts_rows") | selectattr("look_back_span") | list %}
# The first day from which the export holds every stay, code and result of its patients.
# history_from: 2020-01-01
{% endif %}
{% set optional = task.features.items() | rejectattr("1.required") | map("first") | list %}
{% if optional %}
# Optional features that this hospital does not have, from {{ optional | quoted }}.
absent: []
{% endif %}
# If you know how common an outcome is among these patients, say so, like 0.05. It sets the size of the risks.
# expected_rates: {{ "{" }}{{ flow(task.outcomes | first) }}: }
