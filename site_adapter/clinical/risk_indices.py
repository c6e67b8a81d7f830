"""Risk indices: Charlson (the code lists of Quan et al. 2005, the weights of 1987) and LACE (van Walraven 2010)."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from bundle.arrays import Floats, Mask, Sparse
from site_adapter.clinical.code_systems import FAMILIES, Code


class _Condition(NamedTuple):
    """A condition's weight and code prefixes. `a-b` denotes every prefix from a to b."""

    weight: int
    icd9: str
    icd10: str


_CONDITIONS = {
    "myocardial infarction": _Condition(1, "410 412", "I21 I22 I252"),
    "heart failure": _Condition(
        1,
        "39891 40201 40211 40291 40401 40403 40411 40413 40491 40493 4254-4259 428",
        "I099 I110 I130 I132 I255 I420 I425-I429 I43 I50 P290",
    ),
    "peripheral vascular": _Condition(
        1,
        "0930 4373 440 441 4431-4439 4471 5571 5579 V434",
        "I70 I71 I731 I738 I739 I771 I790 I792 K551 K558 K559 Z958 Z959",
    ),
    "cerebrovascular": _Condition(1, "36234 430-438", "G45 G46 H340 I60-I69"),
    "dementia": _Condition(1, "290 2941 3312", "F00-F03 F051 G30 G311"),
    "chronic pulmonary": _Condition(1, "4168 4169 490-505 5064 5081 5088", "I278 I279 J40-J47 J60-J67 J684 J701 J703"),
    "rheumatic": _Condition(1, "4465 7100-7104 7140-7142 7148 725", "M05 M06 M315 M32-M34 M351 M353 M360"),
    "peptic ulcer": _Condition(1, "531-534", "K25-K28"),
    "mild liver": _Condition(
        1,
        "07022 07023 07032 07033 07044 07054 0706 0709 570 571 5733 5734 5738 5739 V427",
        "B18 K700-K703 K709 K713-K715 K717 K73 K74 K760 K762-K764 K768 K769 Z944",
    ),
    "diabetes": _Condition(
        1, "2500-2503 2508 2509", " ".join(f"E1{category}{suffix}" for category in range(5) for suffix in "01689")
    ),
    "complicated diabetes": _Condition(
        2, "2504-2507", " ".join(f"E1{category}{suffix}" for category in range(5) for suffix in "23457")
    ),
    "hemiplegia": _Condition(2, "3341 342 343 3440-3446 3449", "G041 G114 G801 G802 G81 G82 G830-G834 G839"),
    "renal": _Condition(
        2,
        "40301 40311 40391 40402 40403 40412 40413 40492 40493 582 5830-5837 585 586 5880 V420 V451 V56",
        "I120 I131 N032-N037 N052-N057 N18 N19 N250 Z490-Z492 Z940 Z992",
    ),
    "cancer": _Condition(
        2, "140-172 174-194 1950-1958 200-208 2386", "C00-C26 C30-C34 C37-C41 C43 C45-C58 C60-C76 C81-C85 C88 C90-C97"
    ),
    "severe liver": _Condition(3, "4560-4562 5722-5728", "I850 I859 I864 I982 K704 K711 K721 K729 K765-K767"),
    "metastatic cancer": _Condition(6, "196-199", "C77-C80"),
    "aids": _Condition(6, "042-044", "B20-B22 B24"),
}
_SUPERSEDED_BY = {"diabetes": "complicated diabetes", "mild liver": "severe liver", "cancer": "metastatic cancer"}
WEIGHTS_OF_1987 = {name: condition.weight for name, condition in _CONDITIONS.items()}


def compute_charlson_index(
    codes: Sequence[Code], indicator_matrix: Sparse, weights: Mapping[str, int] = WEIGHTS_OF_1987
) -> Floats:
    """Return each node's index from `indicator_matrix`, [nodes, codes]. Conditions not in `weights` count 0.

    Heart failure counts 1. Cancer counts 2, but nothing beside the 6 of its metastases:

    >>> codes = [Code("icd10cm", code, ()) for code in ("I509", "C509", "C787")]
    >>> compute_charlson_index(codes, csr_array([[1, 1, 0], [1, 1, 1]]))
    array([3., 7.])
    """
    code_conditions = np.zeros((len(codes), len(_CONDITIONS)), np.float32)
    for index, code in enumerate(codes):
        if code.system in FAMILIES["diagnoses"]:
            lists = [entry.icd9 if code.system == "icd9cm" else entry.icd10 for entry in _CONDITIONS.values()]
            code_conditions[index] = [code.code.startswith(_expand_prefixes(prefix_list)) for prefix_list in lists]
    has_condition = dict(zip(_CONDITIONS, (indicator_matrix @ csr_array(code_conditions)).toarray().T > 0, strict=True))
    for milder, severer in _SUPERSEDED_BY.items():
        has_condition[milder] &= ~has_condition[severer]
    return np.asarray(sum(weight * has_condition[name] for name, weight in weights.items()), float)


@cache
def _expand_prefixes(prefix_list: str) -> tuple[str, ...]:
    """Expand the ranges in `prefix_list`.

    >>> _expand_prefixes("I099 I60-I62")
    ('I099', 'I60', 'I61', 'I62')
    """
    return tuple(
        f"{letter}{number:0{len(first)}}"
        for letter, first, last in re.findall(r"([A-Z]?)(\d+)(?:-[A-Z]?(\d+))?", prefix_list)
        for number in range(int(first), int(last or first) + 1)
    )


# A stay gets the next of these points from each of these days on.
_DAYS_FOR_POINTS = (1, 2, 3, 4, 7, 14)
_LENGTH_POINTS = np.array([0, 1, 2, 3, 4, 5, 7])
_ACUTE_POINTS = 3
_HIGH_COMORBIDITY = 4
_HIGH_COMORBIDITY_POINTS = 5
_MAX_VISIT_POINTS = 4

COMORBIDITY_WEIGHTS = {
    "myocardial infarction": 1,
    "cerebrovascular": 1,
    "peripheral vascular": 1,
    "diabetes": 1,
    "heart failure": 2,
    "chronic pulmonary": 2,
    "complicated diabetes": 2,
    "mild liver": 2,
    "renal": 2,
    "cancer": 2,
    "dementia": 3,
    "rheumatic": 3,
    "severe liver": 4,
    "aids": 4,
    "metastatic cancer": 6,
}
"""LACE's weights for Charlson's conditions, which differ from those of 1987.

These are from the scoring sheet in Table 1 of doi:10.1186/1471-2261-14-97. The sheet has no HIV, and gives renal
disease 2 or 4 by a severity that the code lists do not tell. Those two follow BMJ Open's table of the index,
bmjopen.bmj.com/highwire/markup/121028/expansion, which agrees on all the others.
"""


def compute_lace_index(days: Floats, acute: Mask, charlson: Floats, emergency_visits: Floats) -> Floats:
    """Compute LACE from length of stay, acuity, comorbidity, and emergency visits in the last six months.

    `charlson` uses COMORBIDITY_WEIGHTS. Three days, unplanned, with heart failure and COPD:

    >>> compute_lace_index(np.array([3.0]), np.array([True]), np.array([4.0]), np.array([0.0]))
    array([11.])
    """
    length = _LENGTH_POINTS[np.searchsorted(_DAYS_FOR_POINTS, days, "right")]
    comorbidity = np.where(charlson >= _HIGH_COMORBIDITY, _HIGH_COMORBIDITY_POINTS, charlson)
    visits = np.minimum(emergency_visits, _MAX_VISIT_POINTS)
    return np.asarray(length + _ACUTE_POINTS * acute + comorbidity + visits, float)
