"""Common labs and vitals, with their names, ranges and unit conversions. An unknown unit is never guessed."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from bundle.arrays import Floats, Integers, Mask
from site_adapter.text.parsing import normalize_header, split_words


@dataclass(frozen=True)
class Analyte:
    """A lab or vital sign. Lists of names and units are space-separated strings."""

    name: str
    synonyms: str
    units: str
    median_range: tuple[float, float]
    """The range of any hospital's median value."""
    plausible_range: tuple[float, float] | None
    """A range far wider than a patient is likely to survive."""
    molar_mass: float | None = None
    valence: int | None = None
    substance: str | None = None
    """Analytes that share this are one substance on different mass bases, and are equal in moles."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.synonyms.split())

    @property
    def common_units(self) -> tuple[str, ...]:
        return tuple(self.units.split())

    @property
    def unit(self) -> str:
        """The unit of `median_range` and `plausible_range`."""
        return self.common_units[0]


ANALYTES = (
    Analyte("creatinine", "crea creat cr scr", "mg/dL umol/L mg/L mmol/L", (0.15, 14), (0.01, 80), 113.12),
    # Urea nitrogen weighs only the two atoms of nitrogen in each molecule of urea.
    Analyte(
        "bun",
        "ureanitrogen bloodureanitrogen urean harnstoffn harnstoffstickstoff",
        "mg/dL mmol/L",
        (4, 120),
        (0.5, 500),
        28.014,
        substance="urea",
    ),
    Analyte("urea", "bloodurea harnstoff urée uree", "mmol/L mg/dL", (1.5, 45), (0.1, 200), 60.06, substance="urea"),
    Analyte("sodium", "na", "mmol/L mEq/L", (110, 170), (70, 230), 22.99, 1),
    Analyte("potassium", "k", "mmol/L mEq/L mg/dL", (2, 8), (0.5, 20), 39.098, 1),
    Analyte("chloride", "cl", "mmol/L mEq/L", (75, 130), (40, 200), 35.45, 1),
    Analyte("bicarbonate", "bicar bicarb hco3", "mmol/L mEq/L", (8, 45), (0, 80), 61.017, 1),
    Analyte("aniongap", "", "mmol/L mEq/L", (2, 35), (-30, 80), None, 1),
    Analyte("calcium", "ca totalcalcium", "mg/dL mmol/L mEq/L", (5.5, 15), (1, 35), 40.078, 2),
    Analyte("ionizedcalcium", "ionisedcalcium cai freecalcium", "mmol/L mg/dL mEq/L", (0.7, 1.8), (0.1, 6), 40.078, 2),
    Analyte("magnesium", "mg", "mg/dL mmol/L mEq/L", (1.2, 6), (0.1, 30), 24.305, 2),
    Analyte("phosphate", "phos phosphorus", "mg/dL mmol/L", (1.7, 10), (0, 50), 30.974),
    Analyte("glucose", "glu gluc", "mg/dL mmol/L g/L", (40, 700), (1, 3_000), 180.16),
    Analyte("lactate", "lact lacticacid", "mmol/L mg/dL", (0.4, 9), (0, 60), 90.08, 1),
    Analyte("bilirubin", "bili tbili totalbilirubin bilirubintotal", "mg/dL umol/L", (0.05, 20), (0, 100), 584.66),
    Analyte("albumin", "alb", "g/dL g/L", (1.2, 6), (0.1, 10), 66_500),
    Analyte("totalprotein", "protein", "g/dL g/L", (3, 10), (0.3, 20)),
    Analyte("cholesterol", "chol", "mg/dL mmol/L", (20, 400), (0, 4_000), 386.65),
    Analyte("triglycerides", "trig", "mg/dL mmol/L", (30, 900), (1, 30_000), 885.7),
    Analyte("uricacid", "urate", "mg/dL umol/L mmol/L", (1.5, 15), (0, 100), 168.11),
    # Molar haemoglobin is by convention that of the monomer.
    Analyte("hemoglobin", "haemoglobin hgb hb", "g/dL g/L mmol/L", (4, 22), (0.5, 30), 16_114.5),
    Analyte("hematocrit", "haematocrit hct", "% L/L", (12, 65), (1, 90)),
    Analyte("hba1c", "a1c", "% mmol/mol", (4, 15), (2.5, 30)),
    Analyte("platelets", "plt plateletcount", "10*3/uL /uL", (10, 900), (0, 6_000)),
    Analyte(
        "wbc",
        "wbccount whitecells whitecellcount whitebloodcells leukocytes leucocytes",
        "10*3/uL /uL",
        (0.2, 100),
        (0, 1_500),
    ),
    Analyte("crp", "creactiveprotein", "mg/L mg/dL", (0.3, 400), (0, 900)),
    Analyte("fibrinogen", "fgn", "mg/dL g/L", (50, 1_000), (0, 3_000)),
    Analyte("alt", "", "U/L ukat/L", (5, 3_000), (0, 100_000)),
    Analyte("pco2", "paco2", "mmHg kPa", (18, 100), (2, 300)),
    Analyte("po2", "pao2", "mmHg kPa", (25, 450), (2, 800)),
    Analyte("temperature", "temp bodytemperature", "Cel [degF]", (30, 42), (10, 47)),
    Analyte("pulse", "hr heartrate", "1/min", (35, 200), (0, 400)),
    Analyte("respiratoryrate", "resp rr resprate respiration respirations", "1/min", (6, 80), (0, 200)),
    Analyte("map", "meanarterialpressure meanbp bpmean abpmean nibpmean", "mmHg kPa", (25, 220), (0, 400)),
    Analyte("spo2", "o2sat oxygensaturation", "% fraction", (60, 100), (0, 100)),
    Analyte("fio2", "", "% fraction", (20, 100), (15, 100)),
    Analyte("weight", "bodyweight", "kg lb g", (0.4, 150), (0.2, 700)),
    Analyte("height", "bodyheight", "cm m in", (25, 200), (15, 280)),
    Analyte("age", "", "years months days", (0, 110), None),
)
_BY_SYNONYM = {name: analyte for analyte in ANALYTES for name in analyte.names}
# Other quantities with the same units and magnitude as an analyte.
_RELATIVES = {
    "bilirubin": "directbilirubin",
    "cholesterol": "ldl hdl",
    "alt": "ast alp ggt ldh",
    "map": "sbp dbp systolic diastolic",
    "spo2": "sao2",
}
_BY_NAME = _BY_SYNONYM | {name: _BY_SYNONYM[key] for key, names in _RELATIVES.items() for name in names.split()}
# LOINC's "Urea nitrogen" and "Urea", each by mass and by moles, in serum or plasma and in blood.
UREA_LOINC = dict.fromkeys(("3094-0", "14937-7", "6299-2", "59570-2"), "bun")
UREA_LOINC |= dict.fromkeys(("3091-6", "22664-7", "20977-5", "72903-8"), "urea")
_UREA_NITROGEN = re.compile(
    r"\b(bun|urea ?n|harnstoff ?n)\b|urea ?nitrogen|harnstoff ?stickstoff|azote ur|nitr.geno ur"
)
_UREA = re.compile(r"\b(urea|ur[eé]e|ureum|harnstoff)\b")


def is_synonym(name: str, other: str) -> bool:
    analyte = _BY_SYNONYM.get(normalize_header(name))
    return analyte is not None and analyte is _BY_SYNONYM.get(normalize_header(other))


def find_analyte(name: str) -> Analyte | None:
    """Return the analyte that `name` denotes, or whose units and magnitude it shares.

    >>> find_analyte("Serum Creatinine").unit, find_analyte("AST").name
    ('mg/dL', 'alt')
    """
    return _BY_NAME.get(normalize_header(name).removeprefix("serum").removeprefix("plasma"))


def find_measured_analyte(name: str) -> Analyte | None:
    """Identify a test's analyte from its name, description or LOINC code, if it has several mass bases.

    >>> [find_measured_analyte(name).name for name in ("Urea Nitrogen, POC", "3094-0", "S-Urea")]
    ['bun', 'bun', 'urea']
    """
    words = " ".join(split_words(name))
    if _UREA_NITROGEN.search(words):
        return find_analyte("bun")
    analyte = find_analyte("urea" if _UREA.search(words) else UREA_LOINC.get(name.upper().removeprefix("LOINC/"), name))
    return analyte if analyte and analyte.substance else None


@dataclass(frozen=True)
class Conversion:
    """An affine unit conversion: value * scale + shift."""

    scale: float = 1.0
    shift: float = 0.0

    def __call__(self, value: float) -> float:
        return value * self.scale + self.shift

    def invert(self, value: float) -> float:
        return (value - self.shift) / self.scale


_PREFIXES = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12}
_LITRES = {"l": 1.0, "dl": 0.1, "100ml": 0.1, "ml": 1e-3, "nl": 1e-9}
_LITRES |= dict.fromkeys(("ul", "mm3", "cumm", "cmm"), 1e-6)
_AMOUNTS = {"g": "mass", "mol": "moles", "eq": "charge", "u": "activity", "iu": "activity"}
_COUNTS = {"k": 1e3, "thou": 1e3, "th": 1e3, "m": 1e6, "mil": 1e6, "g": 1e9, "t": 1e12}
_COUNTS |= dict.fromkeys(("", "1", "#", "cells"), 1)
_COUNTS |= {f"10^{power}": 10.0**power for power in (3, 4, 6, 9, 12)}
_SIMPLE_UNITS = {
    "temperature": {"cel c celsius centigrade": 1.0, "f fahrenheit": 5 / 9},
    "pressure": {"mmhg torr": 1.0, "kpa": 7.50062, "cmh2o": 0.735559},
    "rate": {"1/min /min bpm beats/min breaths/min insp/min br/min permin perminute min-1 beats/minute": 1.0},
    "fraction": {"% percent pct": 0.01, "1 l/l fraction ratio": 1.0},
    "weight": {
        "kg kgs kilogram kilograms": 1.0,
        "g gram grams": 1e-3,
        "lb lbs lb_av pounds": 0.45359237,
        "oz oz_av": 0.0283495,
    },
    "length": {"cm": 1.0, "m": 100.0, "mm": 0.1, "in inch inches in_i": 2.54, "ft ft_i": 30.48},
    "volume": {"l": 1.0, "ml cc": 1e-3, "fl um3": 1e-15},
    "time": {
        "s sec secs seconds": 1.0,
        "min minutes": 60.0,
        "h hr hrs hour hours": 3_600.0,
        "d day days": 86_400.0,
        "wk wks week weeks": 604_800.0,
        "mo mos mth mths month months": 2_629_800.0,
        "a y yr yrs year years": 31_557_600.0,
    },
    "acidity": {"ph units": 1.0},
    "ifcc": {"mmol/mol": 1.0},
}


def _build_unit_table() -> dict[str, dict[str, float]]:
    """Map each unit to its factor in each dimension that it can denote: G/L is grams, or 10^9 cells."""
    table: dict[str, dict[str, float]] = {}
    for dimension, factors in _SIMPLE_UNITS.items():
        for spellings, factor in factors.items():
            for spelling in spellings.split():
                table.setdefault(spelling, {})[dimension] = factor
    for volume, litres in _LITRES.items():
        for prefix, factor in _PREFIXES.items():
            for amount, dimension in _AMOUNTS.items():
                table.setdefault(f"{prefix}{amount}/{volume}", {})[dimension] = factor / litres
        for count, factor in _COUNTS.items():
            table.setdefault(f"{count}/{volume}", {})["count"] = factor / litres
    table |= {"ukat/l": {"activity": 60.0}, "mg%": table["mg/dl"], "g%": table["g/dl"], "units/l": table["u/l"]}
    return table


_UNIT_TABLE = _build_unit_table()
# UCUM calls annotations meaningless (section 6), but laboratories put a value's basis there. Units that name different
# bases of one set cannot be converted. A D-dimer in FEU is about twice that in DDU, by a factor that varies with the
# assay (fritsmafactor.com/d-dimer-reporting).
_BASES = (re.compile("feu|ddu"), re.compile("copies|iu"))
# The master equation between HbA1c's two reference systems, NGSP % = 0.09148 IFCC + 2.152, as a fraction.
_HBA1C_SLOPE = 0.0009148
_HBA1C_INTERCEPT = 0.02152
_LOGARITHM = re.compile(r"(?<![a-z])(log|lg|ln)")
_NORMALIZATION_RULES = [
    (r"^\s*\{[^{}]*\}\s*$", "1"),  # an annotation alone is the unit 1 (UCUM, section 6)
    (r"\{.*?\}|\(?(feu|ddu)\)?|[\[\]\s°º]|deg(rees?)?\.?", ""),
    (r"^[x×*]?10[\^*e]?(\d+)/", r"10^\1/"),
    (r"^(mc|micro)(?=g|mol|l)|μ", "u"),
    (r"/mcl$", "/ul"),
    (r"^gm(?=[/%])", "g"),
]


def _normalize_unit(unit: str) -> str:
    text = unicodedata.normalize("NFKC", unit.replace("º", "")).casefold()
    for pattern, replacement in _NORMALIZATION_RULES:
        text = re.sub(pattern, replacement, text)
    return text


def is_unit(text: str) -> bool:
    return _normalize_unit(text) in _UNIT_TABLE


def find_conversion(
    unit: str, target: str, analyte: Analyte | None, measured: Analyte | None = None
) -> Conversion | None:
    """Return the conversion from `unit` to `target` for `analyte`, or None if it is unknown.

    `measured` is the analyte that the site's local name denotes. It matters only if that is the same substance as
    `analyte` on another mass basis. Otherwise the site's mapping is trusted.

    >>> round(find_conversion("mg/dL", "mmol/L", find_analyte("urea"), measured=find_analyte("BUN"))(14), 1)
    5.0
    """
    if _has_incompatible_basis(unit.casefold(), target.casefold()):
        return None
    if analyte and measured and measured.substance and measured.substance == analyte.substance and measured != analyte:
        moles = _get_factors(unit, measured).get("moles")
        target_moles = _get_factors(target, analyte).get("moles")
        return Conversion(moles / target_moles) if moles and target_moles else None
    if _normalize_unit(unit) == _normalize_unit(target):
        return Conversion()
    source_factors, target_factors = (_get_factors(name, analyte) for name in (unit, target))
    if "temperature" in source_factors and "temperature" in target_factors:
        scale = source_factors["temperature"] / target_factors["temperature"]
        return Conversion(scale, _get_freezing_point(target_factors) - _get_freezing_point(source_factors) * scale)
    if analyte and analyte.name == "hba1c" and {*source_factors, *target_factors} == {"fraction", "ifcc"}:
        if "ifcc" in source_factors:
            return Conversion(_HBA1C_SLOPE / target_factors["fraction"], _HBA1C_INTERCEPT / target_factors["fraction"])
        return Conversion(source_factors["fraction"] / _HBA1C_SLOPE, -_HBA1C_INTERCEPT / _HBA1C_SLOPE)
    shared = [dimension for dimension in target_factors if dimension in source_factors]
    return Conversion(source_factors[shared[0]] / target_factors[shared[0]]) if shared else None


def _get_freezing_point(factors: dict[str, float]) -> float:
    is_celsius = factors["temperature"] == 1
    return 0.0 if is_celsius else 32.0


def _has_incompatible_basis(unit: str, target: str) -> bool:
    """Compare the bases. A unit with no basis matches any, but a logarithm only the same logarithm of the same unit."""
    for bases in _BASES:
        basis = bases.search(unit)
        target_basis = bases.search(target)
        if basis and target_basis and basis[0] != target_basis[0]:
            return True
    logarithm = _LOGARITHM.search(unit)
    target_logarithm = _LOGARITHM.search(target)
    if logarithm and target_logarithm:
        return logarithm[0] != target_logarithm[0] or _normalize_unit(unit) != _normalize_unit(target)
    return bool(logarithm or target_logarithm)


def _get_factors(unit: str, analyte: Analyte | None) -> dict[str, float]:
    factors = dict(_UNIT_TABLE.get(_normalize_unit(unit), {}))
    if analyte and analyte.valence and "charge" in factors:
        factors["moles"] = factors["charge"] / analyte.valence
    if analyte and analyte.molar_mass and "mass" in factors:
        factors["moles"] = factors["mass"] / analyte.molar_mass
    # Only capital G means giga, and only for what is counted.
    may_be_giga = unit.strip().startswith("G") and not (analyte and analyte.molar_mass)
    if "mass" in factors and not may_be_giga:
        factors.pop("count", None)
    return factors


def is_outside(values: Floats, sides: Integers | None, low: Floats | float, high: Floats | float) -> Mask:
    """Return whether each value is outside an inclusive range.

    A side is -1 or 1 where the value is censored, like <30: the true value lies just below or above its number.

    >>> is_outside(np.array([30, 30, 200]), np.array([0, -1, -1]), 30, 200).tolist()
    [False, True, False]
    """
    outside = (values < low) | (values > high)
    if sides is None:
        return outside
    return np.asarray(outside | ((values == low) & (sides < 0)) | ((values == high) & (sides > 0)))


def is_range_undetermined(values: Floats, sides: Integers, low: Floats, high: Floats) -> Mask:
    """Return whether a censored value outside a range could be inside it, as <10 could if the range ends at 5."""
    return ((values > high) & (sides < 0)) | ((values < low) & (sides > 0))
