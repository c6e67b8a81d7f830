"""Matches a hospital's measurement names to the task's, in English, German, French or Spanish.

Matches are only suggestions for a draft. They never determine how a row is read.
"""

import re
from enum import IntEnum
from functools import cache

from site_adapter.clinical.measurements import ANALYTES, is_unit
from site_adapter.onboarding.headers import normalize_words

# One measurement on each line. Word order, accents, and variants such as Kreatinin or creatinina need no entry.
_SYNONYMS = """
creatinine, krea, creatininemie
bun, urea nitrogen, harnstoff n, azote ureique, nitrogeno ureico
urea, azotemie
sodium, natrium, sodio, natremie
potassium, kalium, potasio, kaliemie
chloride, chlore, chlorure, cloro, cloruro
bicarbonate, standardbikarbonat, reserve alcaline
calcium, calcio, calcemie
ionizedcalcium, ionized calcium, free calcium, calcium ionisiert, calcium ionise, calcio ionico
magnesium, magnesio
phosphate, phosphore, fosforo
glucose, blutzucker, bz, glycemie, glucemia
lactate, lactic acid, acide lactique, acido lactico
directbilirubin, direct bilirubin, bili dir, dbili, bilirubin direkt, bilirubine conjuguee, bilirubina directa
totalprotein, gesamteiweiss, proteines, proteinas
platelets, platelet, thrombocytes, thrombozyten, thrombos, plaquettes, plaquetas
wbc, white blood cells, leukos, leucocitos, globules blancs
rbc, red blood cells, erythrocytes, hematies, eritrocitos
neutrophils, neut
lymphocytes, lymph
crp, c reactive protein, c reaktives protein, proteine c reactive
alt, alanine aminotransferase, alat, gpt, sgpt
ast, aspartate aminotransferase, asat, got, sgot
alp, alkaline phosphatase, alkalinephos, alk phos, phosphatases alcalines, fosfatasa alcalina
ldh, lactate dehydrogenase
ck, creatine kinase, cpk
inr, inr pt
ptt, aptt, partial thromboplastin time, tca, ttpa
baseexcess, base excess, be
temperature, korpertemperatur, temperature corporelle
pulse, heart rate, pulse rate, herzfrequenz, hf, pouls, frequence cardiaque, frecuencia cardiaca, fc
respiratoryrate, atemfrequenz, af, frequence respiratoire, frecuencia respiratoria, fr
map, mean pressure, mean bp, mbp, noninvasivemean, mitteldruck, pression moyenne, presion media, pam, tam
sbp, systolic, systolic pressure, systolic bp, noninvasivesystolic, blutdruck systolisch, rr sys, pas, tas
dbp, diastolic, diastolic pressure, diastolic bp, noninvasivediastolic, blutdruck diastolisch, rr dia, pad, tad
spo2, o2 saturation, o2 saturation pulseoxymetry, pulse oximetry, sauerstoffsattigung, saturation, sato2
fio2, inspired o2 fraction
weight, admission weight, daily weight, gewicht, poids, peso
height, grosse, taille, talla
"""
_STOP_WORDS = {
    *("serum", "plasma", "blood", "whole", "venous", "arterial", "level", "poc", "in", "deg", "degrees"),
    *("count", "total", "non", "invasive"),
    *("blut", "gesamt", "im"),
    *("sang", "sanguin", "sanguine", "serique", "totale", "totales", "arterielle", "de"),
    *("sangre", "suero", "serica", "serico", "en"),
}
_OTHER_SPECIMEN = re.compile(
    r"\b(urin\w*|harn|orina|csf|liquor|lcr|pleura\w*|ascit\w*|aszites|fluid|liquid[eo]|stool|stuhl|selles|heces)\b"
)
_POINT_OF_CARE = re.compile(r"\b(gas|bga|blutgas\w*|gaz|gasometria|whole|poc|bedside)\b")
_STEM_RULES = {"^ha?e?m": "hem", "ph": "f", "[kz]": "c", "y": "i", "h": "", r"(.)\1": r"\1", "(en|[aeo]s?|s)$": ""}
_MAX_ABBREVIATION_LENGTH = 4  # such a word is not stemmed


class NameMatch(IntEnum):
    NONE = 0
    PARTIAL = 1
    """The name matches after a part of it is removed."""
    EXACT = 2


def match_measurement_name(name: str, measurement: str) -> NameMatch:
    """Return how well a hospital's `name` matches the task's `measurement`.

    >>> [match_measurement_name(name, "creatinine").name for name in ("Kreatinin (Serum)", "Creatinine, urine")]
    ['EXACT', 'NONE']
    """
    if is_other_specimen(name) and not is_other_specimen(measurement):
        return NameMatch.NONE
    keys = _get_synonym_keys(measurement)
    if any(keys & _build_keys(variant) for variant in (name, split_unit(name)[0], _extract_abbreviation(name))):
        return NameMatch.EXACT
    parts = [re.sub(r"[(\[].*", "", name), *re.findall(r"\((.*?)\)", name), re.sub(r" x ?10+$", "", name)]
    return NameMatch.PARTIAL if any(keys & _build_keys(part) for part in parts) else NameMatch.NONE


def is_known_measurement(name: str) -> bool:
    return _has_synonym_group(name) or _has_synonym_group(split_unit(name)[0])


def is_other_specimen(text: str) -> bool:
    """Return whether `text` names a specimen other than blood."""
    return bool(_OTHER_SPECIMEN.search(normalize_words(text)))


def is_point_of_care(text: str) -> bool:
    """Return whether `text` names a blood gas or a bedside device."""
    return bool(_POINT_OF_CARE.search(normalize_words(text)))


@cache
def split_unit(name: str) -> tuple[str, str | None]:
    """Split a trailing unit from a measurement's name.

    >>> split_unit("HGB_G_L"), split_unit("Sodium")
    (('hgb', 'g/l'), ('Sodium', None))
    """
    if (bracketed := re.fullmatch(r"(.+?)\s*[(\[](.+)[)\]]", name)) and is_unit(bracketed[2]):
        return bracketed[1], bracketed[2]
    words = normalize_words(name).split()
    for length in () if _has_synonym_group(name) else (2, 1):
        if len(words) > length and is_unit(unit := "/".join(words[-length:])) and not unit.isdigit():
            return " ".join(words[:-length]), unit
    return name, None


def _has_synonym_group(name: str) -> bool:
    return any(group & _build_keys(name) for group in _build_synonym_groups())


def _extract_abbreviation(name: str) -> str:
    """Return the ALT of `Alanine aminotransferase (ALT)` if it is a subsequence of the name, else an empty string."""
    match = re.fullmatch(r"(.+)\(([A-Z]{3,})\)", name)
    return match[2] if match and re.match(".*?".join(match[2]), match[1], re.IGNORECASE) else ""


@cache
def _get_synonym_keys(measurement: str) -> frozenset[str]:
    keys = _build_keys(measurement)
    return keys.union(*(group for group in _build_synonym_groups() if group & keys))


@cache
def _build_synonym_groups() -> list[frozenset[str]]:
    lines = [line.split(", ") for line in _SYNONYMS.strip().splitlines()]
    groups = {analyte.name: [*analyte.names] for analyte in ANALYTES}
    groups |= {names[0]: [*groups.get(names[0], ()), *names] for names in lines}
    return [frozenset().union(*map(_build_keys, names)) for names in groups.values()]


@cache
def _build_keys(name: str) -> frozenset[str]:
    """Return the comparison keys of `name`: its words concatenated, with and without stop words, and sorted."""
    words = normalize_words(name).split()
    content = [word for word in words if word not in _STOP_WORDS]
    keys = {_stem_word("".join(words)), _stem_word("".join(content)), " ".join(sorted(map(_stem_word, content)))}
    return frozenset(keys - {""})


def _stem_word(word: str) -> str:
    """Reduce a word to the stem that its spellings in related languages share."""
    if len(word) <= _MAX_ABBREVIATION_LENGTH:
        return word
    for pattern, replacement in _STEM_RULES.items():
        word = re.sub(pattern, replacement, word)
    return word
