"""The stable code of each finding, with its fix and its priority."""

FIXES = {
    "file-missing": "Correct the path, which is relative to site.yaml.",
    "file-unreadable": "Export the file again, as CSV, Parquet or Excel.",
    "file-encoding": "Set `encoding:` on this source, or save the file as UTF-8.",
    "plan-contradicted": "If the feed has really changed, run `fit` again. Otherwise export it as before.",
    "source-unplanned": "Give this source to `fit` too, so that every run reads it in the same way.",
    "file-too-large": "Check that this is the right file. If it is, split it, and name the parts like labs/*.csv.",
    "query-failed": "Correct the `sql:` of this source.",
    "file-cut": "Export the file again, and let the export finish before the run starts.",
    "setting-unused": "None is needed if site.yaml also serves another task. Otherwise correct the name.",
    "table-missing": "Name the table under `tables:` in site.yaml or, from Python, give `tables` to every call.",
    "table-empty": "Export the table again.",
    "column-missing": "Map it under this source's `columns:`, or add it to the export.",
    "column-repeated": "Give the columns different names.",
    "row-ragged": "Put quotes around cells that hold the separator, and close every quote.",
    "row-short": "Check that the file is not truncated, and that no cell is left out in the middle of a row.",
    "line-broken": "Export the file again, and let the export finish.",
    "reference-dangling": "Export all tables of the warehouse from the same moment.",
    "database-failed": "Check the connection, the password in the environment and the query, and run again.",
    # Keys
    "id-missing": "Fill in the id, or remove the row if it is a footer or a total.",
    "id-mangled": "Export ids as text, and do not save the file from a spreadsheet.",
    "id-mismatch": "Use the same ids in every table, and export them as text.",
    "patient-unknown": (
        "None is needed if these are other patients' rows. If they are from your patients' earlier stays, add those "
        "stays to `stays`."
    ),
    "stay-missing": (
        "Export each patient's earlier codes. If a code names only its stay, keep that stay in `stays` too."
    ),
    "history-short": (
        "Set `history_from` to the first day from which the export has every earlier stay and code of its patients."
    ),
    "history-lost": "Export each patient's earlier stays too, or set `history_from` to the first day of the export.",
    "row-repeated": "None is needed, since the row is used only once.",
    "key-conflict": "Keep one row for each id.",
    "stays-overlap": "Join transfers into one stay, unless each is meant to be scored.",
    "stay-never-closed": "Fill in the discharge.",
    "deaths-differ": "Correct whichever record of the death is wrong.",
    # Times
    "time-missing": "Fill in the time.",
    "time-unreadable": (
        "Write times like 2024-03-04 10:30, or list the source's marker under `missing:`. "
        "For numbers, set `offset_unit` or `day_origin`."
    ),
    "time-ambiguous": "Set `date_order: day-first` or `month-first` on this source.",
    "dates-swapped": "Export the file with the same order of day and month as the others.",
    "day-origin-unknown": "Set `day_origin` on this source to the day that is 0, such as 1899-12-30 for a spreadsheet.",
    "time-order": "Correct the times, or check whether two columns are swapped.",
    "time-outside-stay": "Check this source's dates and its `timezone:`.",
    "time-at-midnight": (
        "On this source, set `precision: day` to confirm that they are only dates, or `precision: exact` if the times "
        "are real."
    ),
    "result-time-unknown": (
        "If it says when the row became known, map it as `available_at`. A date alone there means the end of its day, "
        "so join a date and a time of day in `sql:`. If it means something else, list it under this source's "
        "`ignore:`."
    ),
    "result-time-missing": (
        "Map the result time as `available_at` if the source has one. For values that are known at once, as vital "
        "signs are, set `available: time`."
    ),
    "time-repeated": "None is needed unless one hour matters. If it does, export times with their offset from UTC.",
    "times-alike": "Map the real times. If the data has no dates, make up a different admission time for each stay.",
    "time-past-end": "Set `extract_end` to the last day that the extract covers.",
    "timing-unverified": "Make sure that each value was known by the prediction time.",
    # Values
    "number-unreadable": "Correct the values, or list the source's marker under `missing:`.",
    "number-ambiguous": "Set `decimal: point` or `decimal: comma` on this source.",
    "number-mark": "Check that the number is meant as it is written, and correct it if not.",
    "number-bound": (
        "None is needed. The bound is taken as the value, and against a normal range <30 counts as below 30."
    ),
    "number-placeholder": "Map the column that holds each result as it was written, if the source has one.",
    "missing-marker": "List such numbers under the `missing:` of this source, like `missing: [-9, -8]`.",
    "result-void": (
        "None is needed if this column is the result's status. If not, list it under this source's `ignore:`."
    ),
    "unit-unknown": "Map the spelling under `units:`. If the column means something else, list it under `ignore:`.",
    "unit-suspect": "State the real unit under `measurements:`, or correct the unit in the export.",
    "unit-unstated": (
        "Convert the values to home's unit in the source's `sql`, and state that unit. Ask home to name its unit in "
        "the task."
    ),
    "unit-found": "Map it as `unit` to confirm it, or list it under `ignore:` if it means something else.",
    "unit-changed": (
        "Give each row its true `unit`, or make each period a source of its own with `constants: {unit: ...}`."
    ),
    "value-implausible": "Check the unit, and list the source's marker for an empty cell under `missing:`.",
    "value-unmapped": "Map each local value under `values:`. Map one that means missing to null.",
    "name-ambiguous": "List the codes that are meant under `measurements:`, in place of their description.",
    "name-unused": "None is needed unless the task has one of these tests. Then list its name under `measurements:`.",
    "text-became-date": "Export the column as text, and do not save the file from a spreadsheet.",
    # Codes
    "system-missing": "Add a `system` column, or `constants: {system: ...}` on this source.",
    "system-suspect": "If these are procedures, give the source `constants: {system: icd9pcs}`.",
    "system-local": (
        "None is needed for codes of your own. For a standard system, map its name under `values: {system: ...}`."
    ),
    "code-missing": (
        "None is needed if these rows really have no code. Otherwise check which column is mapped as `code`."
    ),
    "code-malformed": "Check the source's `system`, and set `split:` if a cell holds several codes.",
    "code-lost-zeros": "Export codes as text, and do not save the file from a spreadsheet.",
    "code-ungrouped": "Add the codes to the file under `code_groups:`.",
    "codes-at-admission": (
        "On this source, set `available: discharge` to confirm that they are assigned later, or `available: time` if "
        "the times are real."
    ),
    "codes-withheld": "None is needed unless the source has the real time of each code. Then map that as `time`.",
    "codes-at-discharge": "Make sure that a live feed has these codes at discharge, or score once they arrive.",
    "codes-none": (
        "Map the kinds of code that the data request names under `codes`, with their `time`. For codes that are known "
        "on arrival, which billing codes never are, give the source `offset_unit: minutes`, and `time: 0` under its "
        "`constants:`. If you set `edges:`, check its names."
    ),
    # Images
    "image-unusable": "Check the image's path, or export it again. No fix is needed if it is meant to be left out.",
    "images-alike": "Inspect the images: they may be placeholders, or copies of one file.",
    "images-shifted": "Inspect the images: check the view, the cropping, and that bone is white.",
    "embedding-foreign": "Make embeddings with `site_adapter.embed` for this bundle, or remove the column.",
    # The cohort, against home
    "cohort-empty": "Check the stays' times and the columns that define the cohort.",
    "cohort-undecided": "Fill in the value, or correct the column's mapping.",
    "feature-empty": "Map it in site.yaml or, if it is optional, list it under `absent:`.",
    "feature-missing-rate": "Check that every local name for it is mapped and that the export is complete.",
    "feature-shifted": (
        "Check the mapping. If it is right, your patients differ from home's, so validate the model before you use it."
    ),
    "feature-constant": "Check the mapping, and list the source's marker for an empty cell under `missing:`.",
    "feed-gap": "Export the month again, or list it under `skip_months:` to leave its stays without a risk.",
    "feed-changed": "Restore the feed, with each patient's whole look-back. If the change is lasting, run `fit` again.",
    "feed-stale": "Refresh the extract, and run again.",
    "feed-late": "None is needed. Once the feed has arrived, the next run scores or corrects those predictions.",
    "feed-uneven": "Check that the export covers that part of the hospital. Until then, its risks may be wrong.",
    "record-lost": "Export again: a file may be truncated. The recorded risks remain in effect until then.",
    "runs-gap": "Run once on an extract that covers the time since the last run.",
    "stays-gap": "Check that the export covers these months.",
    # Outcomes
    "outcome-unknown": (
        "To train or validate, map the outcome and set `extract_end` in site.yaml. Scoring works without them."
    ),
    "outcome-gap": (
        "Export the missing days. If they lie at either end, set `outcomes_from` and `extract_end` to the days that "
        "the source covers. If they lie between, list their months under `skip_months:`."
    ),
    "outcome-not-events": (
        "Keep only the events, with a `sql:` like `select patient_id, time from 'x.csv' where label = 1`. "
        "If every row is one, list the column under this source's `ignore:`."
    ),
    "outcome-pending": "None is needed. These predictions count once their outcome's time has passed.",
    "outcome-rate": (
        "Check how the outcome is recorded. If it is right, adjust the risks with `fit --recalibrate intercept`."
    ),
    "planned-unknown": "Add a yes/no column `planned` to stays.",
}
"""Causes are listed before their consequences."""

ACCEPTABLE_CODES = {
    "missing-marker",
    "history-lost",
    "dates-swapped",
    "system-suspect",
    "unit-suspect",
    "unit-changed",
    "images-alike",
    "images-shifted",
    "feature-empty",
    "feature-missing-rate",
    "feature-shifted",
    "feature-constant",
    "feed-gap",
    "feed-changed",
    "feed-stale",
    "feed-late",
    "feed-uneven",
    "record-lost",
    "runs-gap",
    "stays-gap",
    "outcome-gap",
    "outcome-not-events",
    "outcome-rate",
}
"""Findings that compare with an expectation, which site.yaml may accept. The others are unreadable rows."""

DATE_DEPENDENT_CODES = {
    *("time-order", "time-outside-stay", "time-past-end", "stays-overlap", "stays-gap", "feed-gap", "feed-stale"),
    *("cohort-empty", "codes-none", "feature-empty", "feature-missing-rate", "outcome-gap", "outcome-rate"),
}
"""Findings that are meaningless while the order of day and month is unknown."""

# These can invalidate a feature or feed for every patient, where most warnings exclude a few rows.
_HIGH_PRIORITY = (
    *("unit-suspect", "unit-unknown", "unit-changed", "value-unmapped", "id-mismatch", "plan-contradicted"),
    *("feature-empty", "feed-gap", "feed-changed", "feed-stale", "codes-none"),
)
# A valid extract from another hospital also produces these.
_LOW_PRIORITY = ("feature-missing-rate", "feature-shifted", "outcome-rate", "outcome-unknown", "outcome-pending")
WARNING_PRIORITIES = dict.fromkeys(_HIGH_PRIORITY, -1) | dict.fromkeys(_LOW_PRIORITY, 1)

_NULL = "Send null for an empty cell."

PATIENT_FIXES = FIXES | {
    "table-missing": "Add this table to the rows, as an empty list if the patient has none.",
    "column-missing": "Give each row a key with this name.",
    "plan-contradicted": "Give each row a key with this name, with null where it has no value.",
    "time-unreadable": f"Write times like 2024-03-04T10:30. {_NULL}",
    "time-outside-stay": "Check the row's time, and its `stay_id`.",
    "result-time-unknown": "If it says when the row became known, name this key `available_at`. If not, leave it out.",
    "number-unreadable": f"Send a number, with a decimal point. {_NULL}",
    "result-void": "None is needed if this key is the result's status. If not, leave it out.",
    "unit-unknown": "Spell the unit as the site's extract or the task does.",
    "unit-suspect": "Give each row its real `unit`.",
    "value-implausible": f"Check the value and its unit. {_NULL}",
    "value-unmapped": f"Use the values of the site's extract or of the task. {_NULL}",
    "name-unused": "If the task has this test, spell its name as the site's extract or the task does.",
    "code-malformed": "Check the row's `system`, and send one code in each row.",
    "system-local": "None is needed for the site's own codes, if the system is spelled as in its extract.",
    "outcome-not-events": "Send a row only for an event that happened, and leave this key out.",
    "stay-missing": "Send the patient's earlier stays, and their codes.",
    "feature-empty": "Send all of the patient's results. If there is none, the risk was computed without it.",
    "record-lost": "Send all of the patient's rows. If a value was voided, the next daily run corrects the card.",
    "history-lost": "Send the patient's earlier stays.",
}
"""The fixes for a served request, whose sender can change the rows but not site.yaml."""
