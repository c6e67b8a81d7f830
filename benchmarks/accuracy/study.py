"""One study: a home and a site, as the same two tables for Allograph and for every baseline."""

from dataclasses import dataclass, replace

import pandas as pd

OUTCOME = "outcome"
_MAX_STAYS = 20_000  # at each hospital, so that the whole benchmark takes minutes


@dataclass(frozen=True)
class Hospital:
    stays: pd.DataFrame
    """In order of time: `stay_id`, `patient_id`, `admitted_at`, `discharged_at`, the features and the outcome.

    A stay ends at its prediction time, so nothing later can reach any model.
    """
    codes: pd.DataFrame
    """`stay_id`, `system` and `code`; and where they are known, `time` and `description`."""

    def select_stays(self, mask: pd.Series) -> Hospital:
        stays = self.stays[mask].reset_index(drop=True)
        return Hospital(stays, self.codes[self.codes.stay_id.isin(stays.stay_id)])

    def sample_patients(self, fraction: float) -> Hospital:
        """Return a random share of the patients, each with all their stays."""
        share = fraction * min(1, _MAX_STAYS / len(self.stays))
        patients = self.stays.patient_id.drop_duplicates().sample(frac=share, random_state=0)
        return self.select_stays(self.stays.patient_id.isin(patients))

    def drop_outcomes(self) -> Hospital:
        return replace(self, stays=self.stays.drop(columns=OUTCOME))

    def drop_descriptions(self) -> Hospital:
        return replace(self, codes=self.codes.drop(columns="description"))


@dataclass(frozen=True)
class Study:
    features: dict[str, dict]
    """As in task.yaml. Each is a number or a category."""
    known_after: str
    """How long after the prediction the outcome is known."""
    windows: list[str]
    """As in site.yaml."""
    home: Hospital
    site: Hospital
    """With codes that home shares."""
    local_codes: pd.DataFrame
    """The site's codes again, in a vocabulary that home has never seen."""

    def sample_patients(self, fraction: float) -> Study:
        """Sample both hospitals, excluding home's patients from the site."""
        home = self.home.sample_patients(fraction)
        site = self.site.select_stays(~self.site.stays.patient_id.isin(self.home.stays.patient_id)).sample_patients(
            fraction
        )
        return replace(self, home=home, site=site)

    @property
    def local_site(self) -> Hospital:
        return Hospital(self.site.stays, self.local_codes[self.local_codes.stay_id.isin(self.site.stays.stay_id)])

    @property
    def until(self) -> pd.Timestamp:
        """The site may learn from what it knew before this time. The stays from then on are the test set."""
        return self.site.stays.discharged_at.iloc[len(self.site.stays) // 2]

    def select_training_stays(self, site: Hospital) -> Hospital:
        return site.select_stays(site.stays.discharged_at < self.until)

    def select_labelled_stays(self, site: Hospital) -> Hospital:
        return site.select_stays(
            site.stays.discharged_at + pd.Timedelta(self.known_after.replace("d", "D")) < self.until
        )

    def select_test_stays(self, site: Hospital) -> Hospital:
        return site.select_stays(site.stays.discharged_at >= self.until)


def anonymize_codes(codes: pd.DataFrame) -> pd.DataFrame:
    """Replace the codes by opaque ids, keeping their descriptions."""
    numbers, _ = pd.factorize(codes.system + ":" + codes.code)
    return codes.assign(system="local", code=[f"n{index}" for index in numbers])
