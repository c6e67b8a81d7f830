"""The settings in site.yaml for a standard warehouse (OMOP, MEDS or FHIR) or a database connection."""

import re
from typing import Literal, Self
from urllib.parse import unquote

from pydantic import Field, field_validator, model_validator

from bundle.errors import suggest_choice
from bundle.strict import StrictModel

CODE_FEEDS = ("diagnoses", "procedures", "drugs")
DIED_IN_STAY = "died_in_stay"
"""An outcome with this name is labelled from all death records, since a discharge record often omits the death."""
DIED_IN_HOSPITAL = "died_in_hospital"
"""The MEDS equivalent. It differs if a stay ends before the patient leaves hospital, as in intensive care."""
HOSPITAL_ADMISSION = "HOSPITAL_ADMISSION"
HOSPITAL_DISCHARGE = "HOSPITAL_DISCHARGE"
_PASSWORD_IN_URL = re.compile(r"(?i)://[^/:]*:.*@|(password|passwd|pwd)\s*=")
_FORMATS_BY_KEY = {
    "database": ("omop",),
    "database_schema": ("omop",),
    "visits": ("omop", "fhir"),
    "identifiers": ("fhir",),
    **dict.fromkeys(("admission", "discharge", "stay_column"), ("meds",)),
}


class Connection(StrictModel):
    url: str
    """A SQLAlchemy URL without the password, like postgresql+psycopg://reader@warehouse/cdm."""
    password_env: str = "ALLOGRAPH_DATABASE_PASSWORD"
    """The environment variable that holds the password."""

    @field_validator("url")
    @classmethod
    def _reject_password(cls, url: str) -> str:
        if _PASSWORD_IN_URL.search(unquote(url)):
            raise ValueError("Take the password out of the URL, and put it in ALLOGRAPH_DATABASE_PASSWORD.")
        return url


class Warehouse(StrictModel):
    format: Literal["omop", "meds", "fhir"]
    path: str | None = None
    """The directory, relative to site.yaml."""
    database: Connection | None = None
    """OMOP: read the tables from this database, in place of `path`."""
    database_schema: str | None = None
    """OMOP: the schema that holds the tables, where it is not the user's default."""
    visits: list[str] | Literal["all"] | None = None
    """Which visits are stays, by default the inpatient ones. OMOP: visit concept ids. FHIR: an Encounter's class,
    type or identifier system."""
    identifiers: list[str] = Field(default_factory=list)
    """FHIR: the identifier systems whose values become patient and stay ids, in place of resource ids."""
    admission: str = HOSPITAL_ADMISSION
    """MEDS: the code that starts a stay, or its first levels."""
    discharge: str = HOSPITAL_DISCHARGE
    """MEDS: the code that ends a stay, or its first levels."""
    stay_column: str | None = None
    """MEDS: the column that holds each event's stay id, where it has none of the standard names."""
    columns: dict[str, str] = Field(default_factory=dict)
    """For a column that the task names, the column of the warehouse's stays that holds it: {died: died_in_stay}."""
    codes: list[str] = Field(default_factory=lambda: list(CODE_FEEDS))
    """Which of diagnoses, procedures and drugs to read. MEDS also takes the first levels of any other codes."""
    births: Literal["date", "year"] = "date"
    """`year`: the day and month of birth are made up, so age is the difference of years."""
    precision: Literal["day", "exact"] | None = None
    """`day`: times at midnight are dates alone. By default this is inferred from the data."""
    available: Literal["discharge", "time"] | None = None
    """When diagnoses and procedures become known. By default diagnoses count from discharge."""

    @property
    def has_other_stays(self) -> bool:
        """Whether MEDS's stays are other than the admissions to hospital."""
        return self.admission.split("/")[0] != HOSPITAL_ADMISSION

    @model_validator(mode="after")
    def _check_keys_for_format(self) -> Self:
        for name in sorted(self.model_fields_set & _FORMATS_BY_KEY.keys()):
            if self.format not in _FORMATS_BY_KEY[name]:
                formats = " and ".join(_FORMATS_BY_KEY[name])
                raise ValueError(f"'{name}' is only for {formats}; 'format' is {self.format}.")
        for name in self.codes:
            if name not in CODE_FEEDS and self.format != "meds":
                raise ValueError(f"'{name}' is not valid under 'codes'. {suggest_choice(name, CODE_FEEDS)}")
        if (self.path is None) == (self.database is None):
            raise ValueError("Give either 'path' or, for omop, 'database'.")
        if self.database_schema and not self.database:
            raise ValueError("'database_schema' needs 'database'.")
        return self
