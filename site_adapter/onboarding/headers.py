"""Guesses a column's standard name from its header, and whether its first cells are times."""

import re
import unicodedata
from collections.abc import Sequence

from site_adapter.text.parsing import split_words

_NUMBER = "(id|no|num(ber)?|nbr|key)$"
_FOREIGN_NUMBER = "(id|nr|no|n|num|nummer|numero)"
# For each standard name, the headers that hospitals use, the most specific first. They match lower-case words without
# accents. German, French and Spanish have a line of their own.
_HEADER_PATTERNS = {
    "admitted_at": (
        r"adm(?!in)|arriv",
        r"aufn|eintritt|entree|ingreso",
        r"\bin ?(time|d)",
        r"start|begin|debut|inicio|\bvon\b",
    ),
    "discharged_at": (
        r"disch|\bdc\b|depart|^left$",
        r"entl|austritt|sortie|\balta\b|egreso",
        r"\bout ?(time|d)",
        r"\bend|stop|\b(fin|bis)\b",
    ),
    "ended_at": (
        r"\bend|end ?(time|date|offset)|stop|discontinu|expir|disch|\bout ?time",
        r"ende\b|entlass|sortie|\b(fin|bis|alta)\b",
    ),
    "died_at": (r"death|died|\bdod\b|deceased", r"\btod|sterbe|verstorben|deces|defuncion|fallec|muerte|exitus"),
    "born_at": (r"birth|born|\bdob\b", r"\bgeb|naiss|nacim"),
    "available_at": (
        r"availab|result|^res\b|^store|releas|report|issued|complet|\b(filed|final|signed)"
        r"|verif|authori[sz]|validat|approv",
        r"befund|freigabe|rendu|informe|validac|saisie",
        r"entered|entry",
    ),
    "time": (
        r"^time$|collect|drawn|taken|specim|chart|record|given|admin|onset|perform|observ|measur",
        r"entnahme|abnahme|messzeit|prelev|mesure|extraccion|toma\b|muestra",
        r"start|begin|debut|inicio",
    ),
    "offset": (r"offset|elapsed|^time$|\b(seconds?|minutes?|hours?|days?)\b",),
    "stay_id": (
        rf"csn|hadm|stay ?{_NUMBER}",
        rf"(enc(ounter)?|visit|admission|episode|spell|case) ?{_NUMBER}",
        rf"^({_FOREIGN_NUMBER} )?(de )?(fall|aufenthalts?|sejour|venue|episodio|ingreso)( ?{_FOREIGN_NUMBER})?$"
        r"|^(nda|iep)$",
        r"^(stay|visit|encounter)$",
    ),
    "patient_id": (
        rf"\bmrn\b|(patient|pat|subject|person) ?{_NUMBER}",
        rf"^({_FOREIGN_NUMBER} )?(de )?(pat|patient(en)?|paciente|historia)( ?{_FOREIGN_NUMBER})?$|^(ipp|nhc)$",
        r"(hosp(ital)?|nhs) ?n(o|umber)$|pid$",
    ),
    "name": (
        r"(test|lab|component|analyte|result|measure|item|param|obs)\w* ?(name|desc|label)",
        r"^(name|test|lab|label|analy(te|sis)|assay|investigation|component|parameter|measurement)$",
        r"^(analy(se|t)|untersuchung|examen|parametr[eo]|prueba|determinacion|analito)$",
        r"loinc|^(test|lab|component|item) ?(code|id)$",
    ),
    "value": (
        r"value ?num|num(eric)? ?val",
        r"\bval(ue)?$",
        r"wert$|^(ergebnis|valeur|resultat|valor|resultado)$",
        r"^(lab ?)?result$",
    ),
    "unit": (r"\bunits?$|uom$", r"einheit$|^(unites?|unidad(es)?)$"),
    "normal_low": (r"(ref|normal|range).*low", r"(ref|norm|borne|limite).*(min|unt|inf|bas)|untergrenze"),
    "normal_high": (r"(ref|normal|range).*(high|upper)", r"(ref|norm|borne|limite).*(max|ob|sup|haut)|obergrenze"),
    "code": (
        r"^(dx|diagnosis|procedure|problem|treatment|drug|medication|med|item|order)( ?(name|string))?$",
        r"^code$|(icd|cpt|hcpcs|dx|diag|proc|atc|order)[\w ]*(code|cd)$|^(icd|cpt|atc) ?\d*$",
        r"^(kode|codigo|diagnos(e|tic|tico)|prozedur|acte|procedimiento|medi[ck]ament[eo]?|wirkstoff|farmaco)$"
        r"|^(code|codigo) (de )?(acte|diag|proc|medic)|\b(icd|cim|cie|ops|ccam|atc)\d*\b",
    ),
    "description": (
        r"^label$|long ?title|descr?(iption)?$",
        r"bezeichnung|beschreibung|libelle|descripcion|nombre|text$",
        r"title|name$|label",
    ),
    "system": (r"^(code ?)?system$|^vocabulary$", r"^(katalog|systeme|sistema)$"),
    "position": (r"^(position|seq( ?num)?|sequence|rank|line)$", r"^(rang|orden|posicion)$"),
    "sex": (r"\b(sex|gender)\b", r"geschlecht|\b(sexe|sexo|genero)\b"),
    "age": (r"^age( in| at adm\w*)?( y\w*)?$", r"^(alter|edad)$", r"\b(age|alter|edad)\b"),
}
_DATE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}(T\d|\b(?![.,]\d))|[A-Za-z]{3,9} \d\d?,? \d{4}")


def contains_times(cells: Sequence[str]) -> bool:
    """Return whether most of `cells` start with a date."""
    return 2 * sum(bool(_DATE.match(cell)) for cell in cells) > len(cells)


def rank_header(name: str, header: str) -> int | None:
    """Return 0 if `header` is a specific synonym of the standard `name`, more for a looser one, and None for neither.

    >>> rank_header("admitted_at", "ADM_DTTM"), rank_header("admitted_at", "start"), rank_header("admitted_at", "sex")
    (0, 3, None)
    """
    patterns = _HEADER_PATTERNS.get(name) or (f"^{re.escape(normalize_words(name))}$",)
    return next((rank for rank, pattern in enumerate(patterns) if re.search(pattern, normalize_words(header))), None)


def normalize_words(text: str) -> str:
    """Return the words of `text` in lower case, without accents.

    >>> normalize_words("Date_Entrée")
    'date entree'
    """
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return " ".join(split_words("".join(letters)))
